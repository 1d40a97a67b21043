// Asks for one reply, and writes it into its message and its view.

import { events, json } from "./api.js";
import { pause } from "./dom.js";

const WAITING = "Waiting for the first word…";

function forTheServer({ role, text, images = [] }) {
  const parts = images.map(url => ({ type: "image_url", image_url: { url } }));
  return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
}

async function showLoading(model, view, isWaiting) {
  while (isWaiting()) {
    const listed = await json("v1/models").catch(() => null);
    const state = listed?.data.find(one => one.id === model)?.status.value;
    view.wait(state && state !== "loaded" ? `Loading ${model}…` : WAITING);
    await pause(1000);
  }
}

export async function streamReply(history, message, view, signal) {
  const messages = history.filter(one => one.text || one.images?.length).map(forTheServer);
  const body = { model: message.model, messages, stream: true, stream_options: { include_usage: true } };
  let began = null, hasEnded = false, isCut = false;
  view.wait(WAITING);
  showLoading(message.model, view, () => !began && !hasEnded);
  try {
    for await (const { choices: [choice], usage } of events("v1/chat/completions", body, signal)) {
      const text = choice?.delta.content ?? "", reasoning = choice?.delta.reasoning ?? "";
      if (text || reasoning) began ??= performance.now();
      message.text += text;
      message.reasoning += reasoning;
      view.add(text, reasoning);
      isCut ||= choice?.finish_reason === "length";
      if (began && usage?.completion_tokens > 10) {
        message.remark = `${((1000 * (usage.completion_tokens - 1)) / (performance.now() - began)).toFixed(0)} tokens/s`;
      }
    }
    if (isCut) message.remark = "reached the length limit";
  } catch (error) {
    if (signal.aborted) message.remark = "stopped";
    else message.error = error.message;
  }
  hasEnded = true;
}
