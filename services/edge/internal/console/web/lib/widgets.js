// The parts that pages share.

import { h, svg } from "./dom.js";
import { capital, messageOf, moment, relative, stateOf } from "./format.js";

const icons = {
  sessions: "M3 5h18v6H3zM3 13h18v6H3zM7 8h.01M7 16h.01",
  approvals: "M12 3l8 3v6c0 4.5-3.5 8-8 9-4.5-1-8-4.5-8-9V6zM9 12l2 2 4-4",
  egress: "M21 12a9 9 0 11-18 0 9 9 0 0118 0zM3 12h18M12 3c4 5 4 13 0 18M12 3c-4 5-4 13 0 18",
  nodes: "M6 6h12v12H6zM10 10h4v4h-4zM9 3v3M15 3v3M9 18v3M15 18v3M3 9h3M3 15h3M18 9h3M18 15h3",
  directory: "M3 5h6l2 3h10v11H3z",
  file: "M6 3h8l5 5v13H6zM14 3v5h5",
  symlink: "M5 19c0-7 4-10 13-10M14 5l4 4-4 4",
};

/** @param {keyof typeof icons} name */
export const icon = (name) => svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: icons[name] }));

/** @typedef {"good" | "warn" | "bad" | "busy" | "quiet"} Tone */

/** @type {(text: string, tone: Tone) => HTMLElement} */
export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, capital(text));

/** @type {(session: Session) => Tone} */
export function toneOf(session) {
  /** @type {Record<string, Tone>} */
  const tones = { running: "good", paused: "warn", suspended: "quiet", failed: "bad" };
  return tones[stateOf(session)] ?? "busy";
}

/** @param {Session} session */
export const stateBadge = (session) => badge(stateOf(session), toneOf(session));

/** @param {Record<string, string>} labels */
export const chips = (labels) => Object.entries(labels).map(([name, value]) => h("span", { class: "chip" }, `${name}=${value}`));

/** @param {string | undefined} time */
export const when = (time) => time && h("time", { datetime: time, title: moment(time) }, relative(time));

/** @type {(used: number | undefined, limit: number, text: string) => HTMLElement} */
export function meter(used, limit, text) {
  const share = Math.min((used ?? 0) / limit || 0, 1);
  return h("div", { class: `meter${used === undefined ? " muted" : ""}` }, text,
    h("div", { class: "track" }, h("div", { class: share > 0.9 ? "bar full" : "bar", style: `width:${share * 100}%` })));
}

/** @type {(title: string, ...hint: Child[]) => HTMLElement} */
export const empty = (title, ...hint) => h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, hint));

export const loading = (text = "Loading…") => h("div", { class: "loading", role: "status" }, text);

/** @param {unknown} error */
export const problem = (error) => h("div", { class: "notice bad", role: "alert" }, messageOf(error));

/** @type {(title: string, about: string, ...actions: Child[]) => HTMLElement} */
export const heading = (title, about, ...actions) =>
  h("header", { class: "heading" }, h("div", {}, h("h1", {}, title), h("p", { class: "muted" }, about)), h("div", { class: "actions" }, actions));

/**
 * A column whose name ends in "?" is left out on a narrow screen.
 * @type {(columns: string[], rows: {key: string, cells: Child[]}[]) => HTMLElement}
 */
export function table(columns, rows) {
  const classes = columns.map((name) => (name.endsWith("?") ? "wide-only" : undefined));
  return h("div", { class: "card scrolls" }, h("table", {},
    h("thead", {}, h("tr", {}, columns.map((name, i) => h("th", { scope: "col", class: classes[i] }, name.replace("?", ""))))),
    h("tbody", {}, rows.map(({ key, cells }) => h("tr", { "data-key": key }, cells.map((cell, i) => h("td", { class: classes[i] }, cell)))))));
}

/** @param {Record<string, Child>} named Those with no value are left out. */
export const facts = (named) => h("dl", { class: "facts" }, Object.entries(named).map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]));

/** @type {(label: string, options: Record<string, string>, onchange: () => void) => HTMLSelectElement} */
export const select = (label, options, onchange) =>
  h("select", { "aria-label": label, onchange }, Object.entries(options).map(([value, text]) => h("option", { value }, text)));

/** @type {(text: Child, tone?: Tone) => void} */
export function toast(text, tone = "good") {
  /** @type {HTMLElement} */
  const element = h("div", { class: `toast ${tone}` }, h("span", {}, text), h("button", { class: "plain", "aria-label": "Dismiss", onclick: () => element.remove() }, "×"));
  document.getElementById("toasts")?.append(element);
  setTimeout(() => element.remove(), tone === "bad" ? 20_000 : 6000);
}

/** @type {WeakSet<Element>} */
const working = new WeakSet();

/**
 * A button that ignores clicks while its action runs, and shows any error.
 * @type {(label: string, act: (clicks: number) => unknown, style?: string) => HTMLButtonElement}
 */
export function button(label, act, style) {
  /** @param {{currentTarget: HTMLElement, detail: number}} event */
  async function onclick({ currentTarget: pressed, detail }) {
    if (working.has(pressed)) return;
    working.add(pressed);
    // Unlike an attribute, an animation survives a redraw of the button.
    const pulse = pressed.animate({ opacity: [1, 0.4] }, { duration: 600, direction: "alternate", iterations: Infinity });
    try {
      await act(detail);
    } catch (error) {
      toast(messageOf(error), "bad");
    }
    pulse.cancel();
    working.delete(pressed);
  }
  return h("button", { type: "button", class: style, "data-key": label, onclick }, label);
}
