// Formats the API's values for display.

/** @type {(value: string, prefix: string) => string} */
export const word = (value, prefix) => value.replace(`${prefix}_`, "").replaceAll("_", " ").toLowerCase();

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @type {(count: number, noun: string) => string} */
export const count = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

/** @param {Session} session */
export const titleOf = (session) => session.name || session.id;

/** @param {Session} session */
export const stateOf = (session) => word(session.state, "SESSION_STATE");

/** @param {string | number} value */
export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(Number(value), 1)) / 10), units.length - 1);
  const scaled = Number(value) / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${units[power]}`;
}

/** @param {number} seconds */
export function span(seconds) {
  /** @type {[number, string][]} */
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/** @param {string} time */
export function relative(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  if (Math.abs(seconds) < 5) return "just now";
  return seconds > 0 ? `${span(seconds)} ago` : `in ${span(-seconds)}`;
}

/**
 * The time of day, and the date unless that is today.
 * @param {string} time
 */
export function clock(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...(today ? { second: "2-digit" } : { month: "short", day: "numeric" }) });
}

/** @param {string} time */
export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

/** @param {unknown} error */
export const messageOf = (error) => capital(error instanceof Error ? error.message : String(error));
