// The graph of a session's history and forks, and the actions on a point in it.

import { h, show, update } from "../lib/dom.js";
import { count, moment, stateOf, titleOf } from "../lib/format.js";
import { poll } from "../lib/live.js";
import { sessionLink } from "../lib/paths.js";
import { mayWork } from "../lib/roles.js";
import { button, loading, problem } from "../lib/widgets.js";
import { fork, hasMemory, rollBack } from "../pages/actions.js";
import { diff } from "./diff.js";
import { maxRelatives, readFamily, readRelative } from "./family.js";
import { layOut } from "./layout.js";
import { labelOf, markOf, picture } from "./picture.js";

/** The whole family takes two calls for each member, so it is read less often than the session. */
const familyEvery = 15_000;

/** @param {SessionView} view */
export function timelineTab({ caller, session, signal, refresh: refreshSession }) {
  const current = session().id;
  const [failure, legend, changes] = [h("div"), h("div", { class: "legend" }), h("div")];
  const [canvas, panel] = [h("div", { class: "canvas" }, loading()), h("section", { class: "chosen", "aria-label": "Chosen point" })];
  /** @type {Relative[]} */
  let family = [];
  /** @type {Set<string>} */
  const unfolded = new Set();
  let [selected, familyRead, comparing] = [`${current}-now`, 0, new AbortController()];

  function draw() {
    const rows = layOut(family, unfolded);
    const points = rows.flat();
    const point = points.find(({ id }) => id === selected) ?? points.find(({ id }) => id === `${current}-now`);
    selected = point?.id ?? "";
    update(canvas, picture(rows, { current, selected, choose }));
    update(panel, point && describe(point, mayWork(caller), compare));
    update(legend, summary(family));
  }

  /** @param {Point} point */
  function choose(point) {
    // The selected tick stays visible as newer ones arrive.
    for (const { id } of point.snapshots) unfolded.add(id);
    selected = point.snapshots.at(-1)?.id ?? point.id;
    comparing.abort();
    show(changes);
    draw();
    markOf(canvas, selected)?.focus();
  }

  /** @type {Compare} */
  function compare(title, session, fromSnapshot, toSnapshot) {
    comparing.abort();
    comparing = new AbortController();
    show(changes, diff(title, { session, fromSnapshot, toSnapshot }, AbortSignal.any([signal, comparing.signal])));
    changes.scrollIntoView({ block: "nearest" });
  }

  const refresh = poll(signal, 3, async (signal) => {
    const first = !family.length;
    if (Date.now() - familyRead > familyEvery) {
      family = await readFamily(current, signal);
      familyRead = Date.now();
    } else {
      const fresh = await readRelative(current, signal);
      family = family.map((relative) => (relative.session.id === current && fresh) || relative);
    }
    show(failure);
    draw();
    const now = markOf(canvas, selected);
    if (first && now) canvas.scrollTo(now.offsetLeft - canvas.clientWidth / 3, now.offsetTop - canvas.clientHeight / 2);
  }, (error) => update(failure, problem(error)));

  addEventListener("history", () => {
    familyRead = 0;
    refresh();
    refreshSession();
  }, { signal });
  return [failure, h("div", { class: "card timeline" }, legend, canvas, panel), changes];
}

/** @param {Relative[]} family */
function summary(family) {
  const snapshots = family.reduce((sum, relative) => sum + relative.snapshots.length, 0);
  return [
    h("span", {}, `${family.length >= maxRelatives ? "The nearest " : ""}${count(family.length, "session")}, ${count(snapshots, "snapshot")}`),
    h("span", { class: "key" }, h("span", { class: "dot" }), "Disk"),
    h("span", { class: "key full" }, h("span", { class: "dot" }), "Disk and memory"),
    h("span", { class: "wide-only" }, "Arrow keys move, Enter chooses"),
  ];
}

/** @typedef {(title: string, session: string, from: string, to: string) => void} Compare */

/** @type {(point: Point, works: boolean, compare: Compare) => Child} */
function describe(point, works, compare) {
  const { session, kind, snapshots: [snapshot] } = point;
  const label = labelOf(point);
  const about = snapshot
    ? [moment(snapshot.createTime), hasMemory(snapshot) ? "disk and memory" : "disk only", snapshot.durability === "DURABILITY_STORED" ? "stored" : "on its node", snapshot.id]
    : [kind === "now" ? stateOf(session) : moment(session.createTime), "choose a snapshot to compare, browse or go back to"];
  const before = snapshot?.parentSnapshotId;
  return [
    h("div", {}, h("h2", {}, label, h("span", { class: "muted" }, " of "), h("a", { href: sessionLink(session.id) }, titleOf(session))), h("p", { class: "muted small" }, about.join(" · "))),
    h("div", { class: "actions", "data-key": point.id }, snapshot ? [
      button("Diff with now", () => compare(`From “${label}” to now`, session.id, snapshot.id, "")),
      before && button("Diff with previous", () => compare(`From the snapshot before to “${label}”`, session.id, before, snapshot.id)),
      h("a", { class: "button", href: sessionLink(session.id, "files", { snapshot: snapshot.id }) }, "Browse files"),
      works && [button("Fork from here", () => fork(session, snapshot)), button("Roll back to here", () => rollBack(session, snapshot), "primary")],
    ] : kind === "now" && works && button("Fork from here", () => fork(session))),
  ];
}
