// Requests to the server. A 401 asks for the key, and the request is then made again.

import { byId } from "./dom.js";

let key = sessionStorage.getItem("key");
let asking = null;

function askForKey() {
  return (asking ??= new Promise(resolve => {
    const dialog = byId("key-dialog"), field = byId("key");
    byId("key-note").textContent = key ? "That key is wrong." : "Enter what it was given as --api-key.";
    dialog.onclose = () => {
      if (!field.value || !field.validity.valid) return dialog.showModal();
      sessionStorage.setItem("key", (key = field.value.trim()));
      field.value = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  }));
}

export async function request(path, body, signal) {
  for (;;) {
    const sent = key, headers = { "Content-Type": "application/json" };
    if (sent) headers.Authorization = `Bearer ${sent}`;
    const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
    const response = await fetch(path, options).catch(error => {
      throw signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    const reason = (await response.json().catch(() => null))?.error?.message;
    if (response.status !== 401) throw new Error(reason ?? `The server answered with ${response.status}.`);
    if (sent === key) await askForKey();
  }
}

export const json = async (path, body, signal) => (await request(path, body, signal)).json();

export async function* events(path, body, signal) {
  const reader = (await request(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
