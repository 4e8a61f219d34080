// Shows a file as text or as pixels, and never as a document.

import { stream } from "../lib/api.js";
import { h, show } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { bytesOf, locate, pathOf } from "../lib/paths.js";
import { empty, loading, problem } from "../lib/widgets.js";

const maxText = 512 << 10;
const maxImage = 8 << 20;

/** @type {(disk: import("./files.js").Disk, file: FileInfo, signal: AbortSignal) => HTMLElement} */
export function preview(disk, file, signal) {
  const element = h("div", { class: "stack" }, loading());
  const isImage = /\.(png|jpe?g|gif|webp)$/i.test(file.path);
  const limit = isImage ? maxImage : maxText;

  async function draw() {
    let binary = "";
    for await (const { data } of stream("FileService/ReadFile", { ...disk, location: locate(pathOf(file)) }, { signal })) {
      if ((binary += atob(data)).length > limit) break;
    }
    if (!binary) return empty("This file is empty");
    const content = bytesOf(binary.slice(0, limit));
    if (isImage) return picture(content).catch(() => empty("This picture cannot be shown", "Download it to open it."));
    if (content.includes(0)) return empty("This file is not text", "Download it to open it.");
    return [
      binary.length > limit && h("div", { class: "notice" }, `Only the first ${bytes(limit)} are shown.`),
      h("pre", { class: "card source", tabindex: 0 }, new TextDecoder().decode(content).replaceAll("\r\n", "\n")),
    ];
  }
  draw().catch(problem).then((content) => show(element, content));
  return element;
}

/** @param {Uint8Array<ArrayBuffer>} content */
async function picture(content) {
  const bitmap = await createImageBitmap(new Blob([content]));
  const canvas = h("canvas", { width: bitmap.width, height: bitmap.height, role: "img", "aria-label": "The file's picture" });
  canvas.getContext("bitmaprenderer")?.transferFromImageBitmap(bitmap);
  return h("div", { class: "card padded" }, canvas);
}
