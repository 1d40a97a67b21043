// Small helpers. Strings that are given as children stay text.

export const byId = id => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", className: "quiet", onclick, ...properties }, label);

export const note = text => element("p", { className: "note" }, text);
export const problem = text => element("p", { className: "error", role: "alert" }, text);
export const card = (...children) => element("div", { className: "card" }, ...children);
export const pause = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));

export function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

export const bytes = count =>
  count >= 2 ** 30 ? `${(count / 2 ** 30).toFixed(2)} GiB` : `${Math.round(count / 2 ** 20)} MiB`;

export function bar(parts) {
  const node = element("div", { className: "bar" });
  for (const { colour, percent } of parts) {
    node.appendChild(element("div", { className: `c${colour}` })).style.width = `${percent}%`;
  }
  return node;
}

// Enter also confirms a word in an input method, which Safari reports only as key 229.
export function submitOnEnter(field) {
  field.addEventListener("keydown", event => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain http from another machine has only the older way.
  const focused = document.activeElement;
  const field = document.body.appendChild(element("textarea", { value: text, className: "unseen" }));
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  if (!isCopied) throw new Error("The browser refused to copy.");
}

export function copyButton(text) {
  const node = button("Copy", async () => {
    node.textContent = await copy(text()).then(() => "Copied", () => "Not copied");
    await pause(1500);
    node.textContent = "Copy";
  });
  return node;
}

export function codeBlock(pre, title) {
  const head = element("div", {}, element("span", {}, title), copyButton(() => pre.textContent));
  return element("div", { className: "code" }, head, pre);
}
