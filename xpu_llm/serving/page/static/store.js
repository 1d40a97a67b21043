// Conversations, in IndexedDB. Titles are apart, so that listing them reads no images.

import { notify } from "./dom.js";

const STORES = ["titles", "messages"];
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("xpu-llm", 1);
  opening.onupgradeneeded = () => STORES.forEach(name => opening.result.createObjectStore(name));
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(mode, work) {
  try {
    const transaction = (await database).transaction(STORES, mode);
    const request = work(...STORES.map(name => transaction.objectStore(name)));
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    notify(`This browser cannot keep conversations: ${error.message || error.name}`);
  }
}

export async function titles() {
  const all = await transact("readonly", titles => titles.getAll());
  return (all ?? []).sort((one, other) => other.changed - one.changed);
}

export const load = id => transact("readonly", (_, messages) => messages.get(id));

export const save = conversation =>
  transact("readwrite", (titles, messages) => {
    const { id, messages: all } = conversation;
    titles.put({ id, title: all[0].text.slice(0, 80) || "Image", changed: Date.now() }, id);
    return messages.put(all, id);
  });

export const remove = id =>
  transact("readwrite", (titles, messages) => {
    titles.delete(id);
    return messages.delete(id);
  });
