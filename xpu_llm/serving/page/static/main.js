// Shows the view that the address names.

import * as chat from "./chat.js";
import { byId, notify } from "./dom.js";
import * as fits from "./fits.js";
import * as status from "./status.js";

const views = { chat, status, fits };
let shown = null;

function showView() {
  const wanted = Object.keys(views).find(name => location.hash === `#${name}`) ?? "chat";
  for (const name in views) {
    byId(name).hidden = name !== wanted;
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === wanted ? "page" : null;
  }
  if (shown) notify("");
  shown?.abort();
  shown = new AbortController();
  views[wanted].show(shown.signal).catch(error => notify(error.message));
}

addEventListener("hashchange", showView);
showView();
