// The Status view. It asks again only while it can be seen.

import { json } from "./api.js";
import { bar, byId, bytes, card, element, note, pause, problem } from "./dom.js";

const heading = (title, aside) => element("div", { className: "heading" }, element("h2", {}, title), aside);

const usage = (measured, planned) => [
  bar([{ colour: 0, percent: Math.min(100, (100 * measured) / planned) }]),
  note(`${bytes(measured)} measured, of ${bytes(planned)} planned`),
];

function modelCard(model) {
  const figures = {
    Running: model.running,
    Waiting: model.waiting,
    "KV cache": `${Math.round(100 * model.cache_usage)}%`,
    "Tokens/s": model.tokens_per_second?.toFixed(1) ?? "–",
    "First token": model.first_token_seconds === null ? "–" : `${model.first_token_seconds.toFixed(2)} s`,
    Restarts: model.restarts,
  };
  const rows = Object.entries(figures).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, String(value))),
  );
  return card(
    heading(model.name, element("span", { className: `state ${model.state}` }, model.state)),
    note(`${model.format} on ${model.device} · ${model.context.toLocaleString("en")} tokens of context`),
    model.problem && element("p", { className: "error" }, model.problem),
    ...(model.planned_gpu_bytes ? usage(model.measured_gpu_bytes ?? 0, model.planned_gpu_bytes) : []),
    element("dl", {}, ...rows),
  );
}

function cards(status) {
  const memory = card(heading("Main memory"), ...usage(status.measured_bytes, status.planned_bytes));
  return [memory, ...status.models.map(modelCard), note("Speeds are those of the latest reply.")];
}

export async function show(signal) {
  while (!signal.aborted) {
    if (!document.hidden) {
      byId("figures").replaceChildren(...(await json("page/status").then(cards, error => [problem(error.message)])));
    }
    await pause(2000);
  }
}
