// Draws the rows as buttons over lines, and moves among them by the arrow keys.

import { h, svg } from "../lib/dom.js";
import { clock, count, stateOf, titleOf, word } from "../lib/format.js";
import { sessionLink } from "../lib/paths.js";
import { toneOf } from "../lib/widgets.js";
import { hasMemory } from "../pages/actions.js";

const [columnWidth, rowHeight, bend] = [92, 72, 14];

/** @type {Record<string, string>} */
const causes = { request: "Snapshot", schedule: "Tick", rollback: "Left behind", fork: "Fork point", suspend: "Suspend", crash: "Crash", resize: "Resize", diff: "Compared", move: "Move" };

/** @param {Point} point */
export function labelOf({ kind, session, snapshots }) {
  const [snapshot] = snapshots;
  if (kind === "ticks") return count(snapshots.length, "tick");
  if (!snapshot) return kind === "now" ? "Now" : session.parentSessionId ? "Forked" : "Created";
  return snapshot.name || (snapshot.beforeCommand && `Before ${snapshot.beforeCommand}`) || (causes[word(snapshot.cause, "SNAPSHOT_CAUSE")] ?? "Snapshot");
}

/** @param {Point} point */
function captionOf({ kind, session, snapshots }) {
  return kind === "now" ? stateOf(session) : clock(snapshots[0]?.createTime ?? session.createTime);
}

/** @param {Point} point */
const centre = (point) => /** @type {const} */ ([(point.column + 0.5) * columnWidth, (point.row + 0.5) * rowHeight]);

/** @param {Point} point */
function lineTo(point) {
  if (!point.parent) return "";
  const [[fromX, fromY], [x, y]] = [centre(point.parent), centre(point)];
  if (y === fromY) return `M${fromX} ${y}H${x}`;
  // It drops between two columns, clear of the labels.
  const between = fromX + columnWidth / 2;
  return `M${fromX} ${fromY}H${between - bend}q${bend} 0 ${bend} ${bend}V${y - bend}q0 ${bend} ${bend} ${bend}H${x}`;
}

/**
 * @param {Point[][]} rows
 * @param {{current: string, selected: string, choose: (point: Point) => void}} state
 */
export function picture(rows, { current, selected, choose }) {
  const points = rows.flat();
  const width = (rows.reduce((most, row) => Math.max(most, row.at(-1)?.column ?? 0), 0) + 1) * columnWidth;
  /** The path of history that leads to the current state of the page's session. */
  const ancestry = new Set();
  for (let point = points.find(({ id }) => id === `${current}-now`); point; point = point.parent) ancestry.add(point);
  const leftBehind = rows.map((row) => row.at(-1)?.kind !== "now");

  /** @type {(style: string, which: (point: Point) => unknown) => SVGElement} */
  const lines = (style, which) => svg("path", { class: style, d: points.filter(which).map(lineTo).join("") });

  /** @param {Point} point */
  function mark(point) {
    const { id, kind, snapshots: [snapshot], session } = point;
    const style = ["point", kind, kind === "now" && toneOf(session), snapshot && hasMemory(snapshot) && "full", snapshot?.name && "named", ancestry.has(point) && "own"];
    return h("button", {
      class: style.filter(Boolean).join(" "), "data-key": id, tabindex: id === selected ? 0 : -1, "aria-pressed": String(id === selected),
      "aria-label": `${labelOf(point)}, ${captionOf(point)}, of ${titleOf(session)}`, title: labelOf(point),
      style: `left:${point.column * columnWidth}px;top:${point.row * rowHeight}px`,
      onclick: () => choose(point),
      onkeydown(/** @type {KeyboardEvent & {currentTarget: HTMLElement}} */ event) {
        const next = neighbour(rows, point, event.key);
        if (!next || event.altKey) return;
        event.preventDefault();
        markOf(event.currentTarget.parentElement, next.id)?.focus();
      },
    }, h("span", { class: "name" }, labelOf(point)), h("span", { class: "dot" }), h("span", { class: "time" }, captionOf(point)));
  }

  return h("div", { class: "tree", style: `--column:${columnWidth}px;--row:${rowHeight}px` },
    h("div", { class: "lanes" }, rows.map(([first], i) => first && lane(first, Boolean(leftBehind[i]), current))),
    h("div", { class: "points", role: "group", "aria-label": "Timeline", style: `width:${width}px` },
      svg("svg", { width, height: rows.length * rowHeight, "aria-hidden": "true" },
        lines("left", (point) => leftBehind[point.row]), lines("other", (point) => !leftBehind[point.row]), lines("own", (point) => ancestry.has(point))),
      points.map(mark)));
}

/** @type {(first: Point, leftBehind: boolean, current: string) => HTMLElement} */
function lane({ id, session }, leftBehind, current) {
  if (leftBehind) return h("div", { class: "lane muted", "data-key": id }, h("span", { class: "small" }, "Before a rollback"));
  return h("div", { class: session.id === current ? "lane current" : "lane", "data-key": id },
    h("a", { href: sessionLink(session.id), tabindex: -1, title: titleOf(session) }, titleOf(session)));
}

/** @type {(within: Element | null, id: string) => HTMLElement | null | undefined} */
export const markOf = (within, id) => within?.querySelector(`.point[data-key="${CSS.escape(id)}"]`);

/** @type {(rows: Point[][], from: Point, key: string) => Point | undefined} */
function neighbour(rows, from, key) {
  const row = rows[from.row] ?? [];
  /** @param {Point[] | undefined} other */
  const nearest = (other) => other?.find((point) => point.column >= from.column) ?? other?.at(-1) ?? from;
  switch (key) {
    case "ArrowLeft": return from.parent ?? from;
    case "ArrowRight": return row[row.indexOf(from) + 1] ?? from;
    case "ArrowUp": return nearest(rows[from.row - 1]);
    case "ArrowDown": return nearest(rows[from.row + 1]);
    case "Home": return row[0];
    case "End": return row.at(-1);
    default: return undefined;
  }
}
