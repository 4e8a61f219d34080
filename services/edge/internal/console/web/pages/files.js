// Browses a session's files, or a snapshot's.

import { call, send } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { h, show } from "../lib/dom.js";
import { bytes, count, stateOf, word } from "../lib/format.js";
import { pagedList } from "../lib/live.js";
import { encode, locate, nameOf, pathOf, queryFor, readable, sessionLink } from "../lib/paths.js";
import { mayWork } from "../lib/roles.js";
import { button, empty, icon, loading, problem, table, toast, when } from "../lib/widgets.js";
import { preview } from "./preview.js";

/** @typedef {{session: string, snapshot: string}} Disk The session's own, unless a snapshot is named. */

/** @param {SessionView} view */
export function filesTab(view) {
  const { id } = view.session();
  const [path, chosen] = [view.query.get("path") ?? "~", view.query.get("snapshot") ?? ""];
  const element = h("div", { class: "stack" });
  /** @type {(path: string) => string} */
  const linkTo = (path) => sessionLink(id, "files", { path, snapshot: chosen });

  /** @type {(snapshot: string, notice?: Child) => Promise<void>} */
  async function open(snapshot, notice) {
    const [disk, above] = [{ session: id, snapshot }, notice && h("div", { class: "notice" }, notice)];
    show(element, above, loading());
    try {
      const { file } = await call("FileService/StatFile", { ...disk, location: locate(path), followLink: true }, { signal: view.signal });
      show(element, above, browser(view, disk, file, linkTo));
    } catch (error) {
      show(element, above, crumbs(path, linkTo), problem(error));
    }
  }

  // The page's copy of the state may be two seconds old, and a stale one would wake the session.
  show(element, loading());
  call("SessionService/GetSession", { session: id }, { signal: view.signal }).then(({ session }) => {
    const wake = mayWork(view.caller) && button("Wake it", () => open("").then(view.refresh));
    if (chosen) return open(chosen, [h("span", {}, "These are the files of a snapshot."), h("a", { href: sessionLink(id, "files", { path }) }, "See the present ones")]);
    if (stateOf(session) === "running") return open("");
    // A key that only reads gets the disk as it is, and wakes nothing.
    if (!wake && stateOf(session) !== "failed") return open("", h("span", {}, `The session is ${stateOf(session)}, so these are the files on its disk.`));
    if (session.headSnapshotId) return open(session.headSnapshotId, [h("span", {}, `The session is ${stateOf(session)}, so these are the files of its last snapshot.`), wake]);
    return show(element, empty(`The session is ${stateOf(session)}`, wake));
  }, (error) => show(element, problem(error)));
  return element;
}

/** @type {(path: string, linkTo: (path: string) => string) => HTMLElement} */
function crumbs(path, linkTo) {
  const parts = path.startsWith("/") ? path.split("/").filter(Boolean) : [];
  return h("nav", { class: "crumbs", "aria-label": "Path" }, h("a", { href: linkTo("/"), "aria-label": "Root directory" }, "/"),
    parts.map((part, i) => [i > 0 && "/", h("a", { href: linkTo(`/${parts.slice(0, i + 1).join("/")}`) }, readable(part))]));
}

/** @type {(view: SessionView, disk: Disk, file: FileInfo, linkTo: (path: string) => string) => Child} */
function browser({ caller, signal }, disk, file, linkTo) {
  const path = pathOf(file);
  /** @type {(...actions: Child[]) => HTMLElement} */
  const bar = (...actions) => h("div", { class: "toolbar" }, crumbs(path, linkTo), h("div", { class: "actions" }, actions));
  if (file.type === "FILE_TYPE_FILE") {
    return [bar(h("span", { class: "muted" }, bytes(file.size)), button("Download", () => download(disk, path, false))), preview(disk, file, signal)];
  }
  if (file.type !== "FILE_TYPE_DIRECTORY") return [bar(), empty("This is a device, a pipe or a socket")];

  const list = pagedList({
    signal, seconds: 0,
    async read(pageToken, signal) {
      const { files, nextPageToken } = await call("FileService/ListDirectory", { ...disk, location: locate(path), pageToken, pageSize: 200 }, { signal });
      return [files, nextPageToken];
    },
    draw: (/** @type {FileInfo[]} */ files) => table(["Name", "Size", "Mode?", "Owner?", "Modified?"], files.map((entry) => row(entry, linkTo))),
    none: () => empty("This directory is empty"),
  });
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: () => {
    upload(disk, path, [...picker.files ?? []], list.restart);
    picker.value = "";
  } });
  return [
    bar(button("Refresh", list.refresh), button("Download as tar", () => download(disk, path, true)), mayWork(caller) && !disk.snapshot && [picker, button("Upload", () => picker.click(), "primary")]),
    list.element,
  ];
}

/** @type {(file: FileInfo, linkTo: (path: string) => string) => {key: string, cells: Child[]}} */
function row(file, linkTo) {
  const [path, type] = [pathOf(file), word(file.type, "FILE_TYPE")];
  return { key: path, cells: [
    h("a", { class: `entry ${type}`, href: linkTo(path) }, icon(type === "directory" || type === "symlink" ? type : "file"), nameOf(path), file.linkTarget && h("span", { class: "muted" }, `→ ${file.linkTarget}`)),
    h("span", { class: "unbroken" }, type === "file" && bytes(file.size)),
    h("code", {}, file.mode.toString(8).padStart(4, "0")),
    file.owner,
    when(file.modifyTime),
  ] };
}

/** @type {(disk: Disk, path: string, archive: boolean) => Promise<void>} */
async function download(disk, path, archive) {
  const response = await send(`file?${queryFor(path, { ...disk, ...(archive && { archive: "" }) })}`, {});
  // Its type is application/octet-stream, which no browser runs.
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: `${nameOf(path) || "root"}${archive ? ".tar" : ""}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @type {(disk: Disk, directory: string, files: File[], done: () => unknown) => void} */
function upload({ session }, directory, files, done) {
  const body = [h("p", {}, "To ", h("code", {}, readable(directory)), ", replacing any of the same name."), h("ul", {}, files.map(({ name, size }) => h("li", {}, `${name} (${bytes(size)})`)))];
  ask({ title: `Upload ${count(files.length, "file")}?`, body, verb: "Upload" }, async () => {
    for (const file of files) await send(`file?${queryFor(`${directory}/${encode(file.name)}`, { session })}`, { method: "PUT", body: file }).finally(done);
    toast(`Uploaded ${count(files.length, "file")}.`);
  });
}
