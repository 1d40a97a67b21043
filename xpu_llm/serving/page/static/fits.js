// The "What fits?" view.

import { json } from "./api.js";
import { bar, byId, bytes, card, codeBlock, element, note, problem } from "./dom.js";

const form = byId("question"), answer = byId("answer"), fields = form.elements;
const FIRST_MODEL = "Qwen/Qwen3-8B", FIRST_CARD = "arc-b580";
let asking = null;

// The server drew it, from numbers and the names of formats.
const chart = (title, words, innerHTML) =>
  card(element("h2", {}, title), note(words), element("div", { className: "chart", innerHTML }));

// A line may not break at a flag's hyphens.
const unbroken = command => command.split(/( )/).map(word => (word === " " ? word : element("span", {}, word)));

function cards(plan) {
  const memory = bar(plan.parts);
  memory.appendChild(element("b", { title: "budget" })).style.right = `${100 - plan.budget_percent}%`;
  const legend = plan.parts.map(part => element("li", {}, element("i", { className: `c${part.colour}` }), part.label));
  return [
    card(
      element("h2", { className: plan.fits ? "good" : "bad" }, plan.fits ? "It fits" : "It does not fit"),
      element("p", {}, plan.verdict.replace(/^(Fits|Refused): /, "")),
      memory,
      element("ul", { className: "legend" }, ...legend),
      plan.command && codeBlock(element("pre", {}, ...unbroken(plan.command)), "Run it with"),
      element("pre", { className: "details" }, plan.details),
    ),
    chart("Users by context", "How many users can each fill the context at the same time.", plan.frontier_chart),
    chart("Peak memory by step size", `The least that must fit, with ${plan.context} tokens of context.`, plan.step_chart),
  ];
}

async function plan() {
  if (!form.reportValidity()) return;
  asking?.abort();
  const { signal } = (asking = new AbortController());
  const body = { is_served: fields.name.selectedOptions[0].parentNode.id === "served" };
  for (const field of fields) body[field.name] = field.type === "number" ? field.valueAsNumber || null : field.value;
  answer.ariaBusy = "true";
  byId("planning").textContent = "Planning…";
  const shown = await json("page/plan", body, signal).then(cards, error => [problem(error.message)]);
  if (signal.aborted) return;
  answer.replaceChildren(...shown);
  answer.ariaBusy = "false";
  byId("planning").textContent = "";
}

export async function show() {
  if (asking) return;
  const { served, popular, cards } = await json("page/choices");
  const options = names => names.map(name => new Option(name, name));
  fields.name.replaceChildren(
    element("optgroup", { label: "Popular" }, ...options(popular)),
    element("optgroup", { label: "On this server", id: "served" }, ...options(served)),
  );
  fields.card.replaceChildren(...cards.map(one => new Option(`${one.name} · ${bytes(one.memory_bytes)}`, one.id)));
  [fields.name.value, fields.card.value] = [FIRST_MODEL, FIRST_CARD];
  await plan();
}

form.onchange = plan;
