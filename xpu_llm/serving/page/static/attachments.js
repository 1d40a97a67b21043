// The images that wait for the next message: chosen, pasted or dropped.

import { button, byId, element, notify } from "./dom.js";

const images = new Set();

function attach(file) {
  if (byId("attach").hidden) return notify("This model takes no images.");
  if (!file.type.startsWith("image/")) return notify(`${file.name} is not an image.`);
  const reader = new FileReader();
  reader.onerror = () => notify(`${file.name} cannot be read.`);
  reader.onload = () => {
    const image = { url: reader.result };
    const remove = () => {
      images.delete(image);
      node.remove();
      byId("prompt").focus();
    };
    const node = button(element("img", { src: image.url, alt: `Remove ${file.name}` }), remove, { title: "Remove" });
    images.add(image);
    byId("attached").append(node);
  };
  reader.readAsDataURL(file);
}

function attachFrom(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  [...files].forEach(attach);
}

export const hasImages = () => images.size > 0;

export function takeImages() {
  const urls = [...images].map(image => image.url);
  images.clear();
  byId("attached").replaceChildren();
  return urls;
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  [...target.files].forEach(attach);
  target.value = "";
};
// Text that is copied from an office program comes with a picture of itself.
byId("prompt").onpaste = event => void (event.clipboardData.getData("text") || attachFrom(event, event.clipboardData));
byId("chat").ondragover = event => event.preventDefault();
byId("chat").ondrop = event => attachFrom(event, event.dataTransfer);
