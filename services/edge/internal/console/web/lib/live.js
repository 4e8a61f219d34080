// Keeps the page up to date. It polls, since a stream for each tab
// would soon take all of a browser's connections to the edge.

import { h, update } from "./dom.js";
import { button, loading, problem } from "./widgets.js";

/**
 * Calls read now, and after each pause while the tab is visible. The returned function
 * calls it at once. Each call aborts the previous call's signal.
 * @param {AbortSignal} life
 * @param {number} seconds
 * @param {(signal: AbortSignal) => Promise<void>} read
 * @param {(error: unknown) => void} failed
 */
export function poll(life, seconds, read, failed) {
  let round = new AbortController();
  let timer = 0;
  async function refresh() {
    round.abort();
    round = new AbortController();
    clearTimeout(timer);
    const signal = AbortSignal.any([life, round.signal]);
    await read(signal).catch((error) => signal.aborted || failed(error));
    if (!signal.aborted && seconds) timer = setTimeout(() => document.hidden || refresh(), seconds * 1000);
  }
  if (seconds) document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal: life });
  life.addEventListener("abort", () => clearTimeout(timer));
  queueMicrotask(refresh);
  return refresh;
}

/** A filtered page may be empty. After this many, the user must ask for more. */
const maxPagesRead = 20;

/**
 * A list that is read a page at a time.
 * @template Item
 * @param {object} list
 * @param {AbortSignal} list.signal
 * @param {number} list.seconds Between readings, or zero for one alone.
 * @param {(pageToken: string, signal: AbortSignal) => Promise<[Item[], string]>} list.read
 * @param {(items: Item[]) => Child} list.draw
 * @param {() => Child} list.none
 */
export function pagedList({ signal, seconds, read, draw, none }) {
  const element = h("div", { class: "stack" }, loading());
  let tokens = [""];
  /** @type {{items: Item[], next: string} | undefined} */
  let page;
  /** @type {unknown} */
  let failure;

  function redraw() {
    const { items = [], next = "" } = page ?? {};
    const whole = !next && tokens.length === 1;
    const content = items.length ? draw(items) : whole ? none() : h("p", { class: "empty" }, "Nothing on this page.");
    update(element, Boolean(failure) && h("div", { "data-key": "problem" }, problem(failure)), page && [
      h("div", { "data-key": "items", class: "stack" }, content),
      !whole && h("nav", { "data-key": "pages", class: "pager", "aria-label": "Pages" },
        tokens.length > 1 && button("Previous", () => turn(tokens.slice(0, -1))),
        h("span", { class: "muted" }, `Page ${tokens.length}`),
        next && button("Next", () => turn([...tokens, next]))),
    ]);
  }

  const refresh = poll(signal, seconds, async (signal) => {
    let [items, next] = await read(tokens.at(-1) ?? "", signal);
    for (let pages = 1; next && items.length < 20 && pages < maxPagesRead; pages++) {
      const [more, after] = await read(next, signal);
      [items, next] = [[...items, ...more], after];
    }
    [page, failure] = [{ items, next }, undefined];
    redraw();
  }, (error) => {
    failure = error;
    redraw();
  });

  /** @param {string[]} to */
  function turn(to) {
    tokens = to;
    return refresh();
  }
  return { element, refresh, redraw, restart: () => turn([""]), items: () => page?.items ?? [] };
}
