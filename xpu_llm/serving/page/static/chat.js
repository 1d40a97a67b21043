// The Chat view: the open conversation, the list of the others, and the choice of model.

import { json } from "./api.js";
import { hasImages, takeImages } from "./attachments.js";
import { button, byId, element, notify, submitOnEnter } from "./dom.js";
import { ReplyView, userView } from "./messages.js";
import { streamReply } from "./reply.js";
import * as store from "./store.js";

const [list, prompt, picker, scroller] = ["messages", "prompt", "model", "scroller"].map(byId);
const takesImages = new Map();
let conversation = { id: null, messages: [] };
let running = null; // the reply that is being written: { controller, ended }
let followsTheEnd = true;

function viewOf(message, index) {
  if (message.role === "user") return userView(message, text => ask(index, { ...message, text }));
  const view = new ReplyView();
  view.add(message.text, message.reasoning);
  view.end(message, () => ask(index));
  return view.node;
}

function showBusy(isBusy) {
  list.classList.toggle("busy", isBusy);
  if (document.activeElement.matches("body, #stop, #send")) prompt.focus();
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

// Keeps so many messages, adds the user's if there is one, and has the model answer.
function ask(kept, question) {
  if (running) return;
  notify("");
  conversation.id ??= crypto.getRandomValues(new Uint32Array(3)).join("-");
  conversation.messages.length = kept;
  [...list.children].slice(kept).forEach(node => node.remove());
  if (question) list.append(viewOf(question, conversation.messages.push(question) - 1));
  const controller = new AbortController();
  running = { controller, ended: answer(controller.signal) };
}

async function answer(signal) {
  const history = [...conversation.messages], view = new ReplyView();
  const message = { role: "assistant", model: picker.value, text: "", reasoning: "" };
  conversation.messages.push(message);
  list.append(view.node);
  followsTheEnd = true;
  showBusy(true);
  byId("announcement").textContent = "";
  keep();
  await streamReply(history, message, view, signal);
  await keep();
  view.end(message, () => ask(history.length));
  byId("announcement").textContent = message.text;
  running = null;
  showBusy(false);
}

async function keep() {
  sessionStorage.setItem("conversation", conversation.id);
  await store.save(conversation);
  await showTitles();
}

async function stop() {
  running?.controller.abort();
  await running?.ended;
}

async function open(id) {
  await stop();
  conversation = { id, messages: (id && (await store.load(id))) || [] };
  sessionStorage.setItem("conversation", id ?? "");
  list.replaceChildren(...conversation.messages.map(viewOf));
  followsTheEnd = true;
  byId("show-history").ariaExpanded = "false";
  prompt.focus();
  await showTitles();
}

async function remove(id, title) {
  if (!confirm(`Delete "${title}"?`)) return;
  if (id === conversation.id) await open(null);
  await store.remove(id);
  await showTitles();
}

async function showTitles() {
  const rows = (await store.titles()).map(({ id, title }) =>
    element(
      "li",
      {},
      button(title, () => open(id), { className: "quiet title", ariaCurrent: String(id === conversation.id) }),
      button("×", () => remove(id, title), { ariaLabel: `Delete ${title}` }),
    ),
  );
  byId("conversations").replaceChildren(...rows);
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function showChoice() {
  byId("attach").hidden = !takesImages.get(picker.value);
}

export async function show() {
  const { models } = await json("page/status");
  takesImages.clear();
  for (const model of models.filter(model => model.chats)) {
    for (const name of [model.name, ...model.adapters]) takesImages.set(name, model.takes_images);
  }
  const chosen = localStorage.getItem("model");
  picker.replaceChildren(...[...takesImages.keys()].map(name => new Option(name, name, false, name === chosen)));
  picker.hidden = prompt.disabled = byId("send").disabled = !takesImages.size;
  if (!takesImages.size) prompt.placeholder = "No model on this server can chat";
  showChoice();
  if (document.activeElement === document.body) prompt.focus();
}

byId("composer").onsubmit = event => {
  event.preventDefault();
  if (running || !(prompt.value.trim() || hasImages())) return;
  ask(conversation.messages.length, { role: "user", text: prompt.value, images: takeImages() });
  prompt.value = "";
  fitPrompt();
};
picker.onchange = () => {
  localStorage.setItem("model", picker.value);
  showChoice();
};
submitOnEnter(prompt);
prompt.oninput = fitPrompt;
byId("stop").onclick = stop;
byId("chat").onkeydown = event => void (event.key === "Escape" && !event.isComposing && stop());
byId("new-chat").onclick = () => open(null);
byId("show-history").onclick = ({ target }) => {
  target.ariaExpanded = String(target.ariaExpanded !== "true");
  byId("new-chat").focus();
};

// The view follows a growing reply until the reader scrolls up.
let lastTop = 0;
scroller.onscroll = () => {
  const isAtTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  followsTheEnd = isAtTheEnd || (followsTheEnd && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
new ResizeObserver(() => followsTheEnd && scroller.scrollTo(0, scroller.scrollHeight)).observe(list);
document.addEventListener("visibilitychange", () => running && store.save(conversation));
await open(sessionStorage.getItem("conversation") || null);
