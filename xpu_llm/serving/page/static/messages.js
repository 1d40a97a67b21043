// How one message looks.

import { button, copyButton, element, note, problem, submitOnEnter } from "./dom.js";
import { Markdown } from "./markdown.js";

export function userView(message, onEdited) {
  const pictures = message.images.map(src => element("img", { src, alt: "An attached image" }));
  const edit = button("Edit", () => {
    const field = element("textarea", { value: message.text, rows: 4, ariaLabel: "Edited message" });
    const cancel = () => {
      node.replaceChildren(...parts);
      edit.focus();
    };
    const onsubmit = event => {
      event.preventDefault();
      if (field.value.trim() || pictures.length) onEdited(field.value);
    };
    const buttons = [button("Cancel", cancel, { className: "" }), element("button", { className: "primary" }, "Save")];
    node.replaceChildren(element("form", { onsubmit }, field, ...buttons));
    field.onkeydown = event => void (event.key === "Escape" && !event.isComposing && cancel());
    submitOnEnter(field);
    field.focus();
  });
  const parts = [
    element("div", { className: "pictures" }, ...pictures),
    element("div", { className: "bubble", dir: "auto" }, message.text),
    element("div", { className: "actions" }, edit),
  ];
  const node = element("article", { className: "user", ariaLabel: "You" }, ...parts);
  return node;
}

export class ReplyView {
  #thoughts = element("div");
  #thinking = element("details", { hidden: true }, element("summary", {}, "Thinking"), this.#thoughts);
  #markdown = new Markdown();
  #waiting = note("");
  node = element("article", { ariaLabel: "Reply" }, this.#thinking, this.#markdown.node, this.#waiting);

  wait(words) {
    this.#waiting.textContent = words;
  }

  add(text, reasoning) {
    if (text || reasoning) this.#waiting.remove();
    if (text) this.#markdown.add(text);
    if (reasoning) {
      this.#thinking.hidden = false;
      this.#thoughts.append(reasoning);
    }
  }

  end(message, onRetry) {
    this.#waiting.remove();
    this.#markdown.add("", true);
    if (message.error) this.node.append(problem(message.error));
    const about = element("span", {}, [message.model, message.remark].filter(Boolean).join(" · "));
    const buttons = [message.text && copyButton(() => message.text), button("Retry", onRetry)];
    this.node.append(element("div", { className: "actions" }, ...buttons, about));
  }
}
