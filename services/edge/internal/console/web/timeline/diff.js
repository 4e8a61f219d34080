// The files that differ between two points, each of which opens to its patch.

import { send, stream } from "../lib/api.js";
import { h, show } from "../lib/dom.js";
import { bytes, count, messageOf, word } from "../lib/format.js";
import { locate, pathOf, queryFor, readable } from "../lib/paths.js";
import { badge, button, loading, problem } from "../lib/widgets.js";

const pageSize = 200;
const maxLines = 5000;

/** @typedef {{session: string, fromSnapshot: string, toSnapshot: string}} Points */

/** @type {(title: string, points: Points, signal: AbortSignal) => HTMLElement} */
export function diff(title, points, signal) {
  const [list, foot] = [h("div"), h("footer")];
  let total = 0;

  /** @type {(afterPath: string) => Promise<void>} */
  async function readPage(afterPath) {
    show(foot, loading("Comparing…"));
    const enough = total + pageSize;
    try {
      for await (const page of stream("FileService/DiffFiles", { ...points, afterPath }, { signal })) {
        points = { ...points, fromSnapshot: page.fromSnapshotId, toSnapshot: page.toSnapshotId };
        for (const change of page.changes) {
          const file = change.after ?? change.before;
          if (!file) continue;
          if (total === enough) return show(foot, button("Show more", () => readPage(afterPath)));
          list.append(entry(change, file, points, signal));
          afterPath = locate(pathOf(file)).rawPath;
          total++;
        }
      }
      show(foot, h("span", { class: "muted" }, total ? count(total, "change") : "No file differs."));
    } catch (error) {
      show(foot, problem(error));
    }
  }

  readPage("");
  return h("section", { class: "card diff", "aria-label": "Diff" }, h("h2", {}, title), list, foot);
}

/** @param {FileInfo | undefined} file */
const isFile = (file) => file?.type === "FILE_TYPE_FILE";

/** @param {FileInfo | undefined} file */
function describe(file) {
  if (!file) return "";
  const kind = file.linkTarget ? `link to ${file.linkTarget}` : isFile(file) ? bytes(file.size) : word(file.type, "FILE_TYPE");
  return `${kind}, mode ${file.mode.toString(8)}, of ${file.owner}:${file.group}`;
}

/** @type {(change: FileChange, file: FileInfo, points: Points, signal: AbortSignal) => HTMLElement} */
function entry({ before, after, content, kind }, file, points, signal) {
  const [path, body] = [pathOf(file), h("div")];
  const what = word(kind, "FILE_CHANGE_KIND");
  const details = h("details", {},
    h("summary", {}, badge(what, what === "added" ? "good" : what === "removed" ? "bad" : "warn"), h("code", {}, readable(path), file.type === "FILE_TYPE_DIRECTORY" && "/")),
    h("p", { class: "muted small" }, [describe(before), describe(after)].filter(Boolean).join(" → ")), body);

  async function readPatch() {
    const query = queryFor(path, { session: points.session, from: isFile(before) ? points.fromSnapshot : "", to: isFile(after) ? points.toSnapshot : "" });
    return patch(await (await send(`patch?${query}`, { signal })).json());
  }
  if ((isFile(before) || isFile(after)) && content !== "CONTENT_COMPARISON_SAME") {
    details.addEventListener("toggle", () => {
      show(body, loading());
      readPatch().catch((error) => h("p", { class: "muted" }, messageOf(error))).then((drawn) => show(body, drawn));
    }, { once: true });
  }
  return details;
}

/** @param {string} text A unified diff. */
function patch(text) {
  /** @type {Record<string, string>} */
  const styles = { "+": "added", "-": "removed", "@": "hunk" };
  const lines = text.split("\n").slice(2, -1);
  return lines.length > 0 && [
    h("pre", { class: "patch", tabindex: 0 }, lines.slice(0, maxLines).map((line) => h("div", { class: styles[line.charAt(0)] }, line))),
    lines.length > maxLines && h("p", { class: "muted" }, `${count(lines.length - maxLines, "more line")} are not shown.`),
  ];
}
