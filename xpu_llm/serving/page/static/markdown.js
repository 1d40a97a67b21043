// Shows growing Markdown. The server renders it, and is sent only the blocks that can still change.

import { json } from "./api.js";
import { codeBlock, element, pause } from "./dom.js";

const MOST_CHARACTERS = 16000; // as in markdown.py
const PAUSE_MILLISECONDS = 300;
// A long block is sent again only when it has grown by this share, so the work is linear in its length.
const GROWTH = 1 / 8;

let turn = Promise.resolve(); // one request at a time, however many messages are opened at once

function nodesOf(html) {
  const { content } = element("template", { innerHTML: html });
  for (const pre of content.querySelectorAll("pre")) {
    pre.replaceWith(codeBlock(pre.cloneNode(true), pre.firstChild.className.replace("language-", "")));
  }
  return content;
}

export class Markdown {
  #settled = element("div");
  #tail = element("div");
  #raw = element("span", { className: "raw" }); // what the server has not seen yet
  #rest = "";
  #unseen = "";
  #hasEnded = false;
  #isWorking = false;
  node = element("div", { className: "markdown" }, this.#settled, this.#tail);

  add(text, hasEnded = false) {
    this.#unseen += text;
    this.#hasEnded = hasEnded;
    this.#showUnseen();
    if (!this.#isWorking) this.#work();
  }

  get #isDue() {
    return this.#unseen.length > (this.#hasEnded ? 0 : GROWTH * this.#rest.length);
  }

  #showUnseen() {
    this.#raw.textContent = this.#unseen;
    if (!this.#unseen) return this.#raw.remove();
    if (this.#raw.parentNode) return;
    const last = [...this.#tail.querySelectorAll("p, li, td, h1, h2, h3, h4, pre > code")].pop();
    (last ?? this.#tail).append(this.#raw);
  }

  async #work() {
    this.#isWorking = true;
    while (this.#isDue) {
      // If it fails, the text stays as it was written.
      if (!(await (turn = turn.then(() => this.#render()).catch(() => false)))) break;
      if (!this.#hasEnded) await pause(PAUSE_MILLISECONDS);
    }
    this.#isWorking = false;
  }

  async #render() {
    let piece = this.#unseen.slice(0, MOST_CHARACTERS - this.#rest.length);
    const isFull = piece.length < this.#unseen.length;
    if (isFull) piece = piece.slice(0, piece.lastIndexOf("\n") + 1) || piece.replace(/[\ud800-\udbff]$/, "");
    const { settled, tail, rest } = await json("page/markdown", { text: this.#rest + piece, is_full: isFull });
    [this.#rest, this.#unseen] = [rest, this.#unseen.slice(piece.length)];
    this.#raw.remove();
    this.#settled.append(nodesOf(settled));
    this.#tail.replaceChildren(nodesOf(tail));
    this.#showUnseen();
    return true;
  }
}
