// A file's name is bytes that need not be text, so the console keeps paths percent-encoded.

/** @param {string} text */
export const encode = (text) => encodeURIComponent(text).replaceAll("%2F", "/");

/** @param {FileInfo} file */
export function pathOf(file) {
  if (!file.rawPath) return encode(file.path);
  return atob(file.rawPath).replace(/[^\w./-]/g, (byte) => `%${byte.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

/** @param {string} path */
const binary = (path) => path.replace(/%([0-9a-f]{2})/gi, (_, hex) => String.fromCharCode(parseInt(hex, 16)));

/** @param {string} binary */
export const bytesOf = (binary) => Uint8Array.from(binary, (byte) => byte.charCodeAt(0));

/** @param {string} path */
export const readable = (path) => new TextDecoder().decode(bytesOf(binary(path))).replaceAll("\n", "\\n");

/** @param {string} path */
export const nameOf = (path) => readable(path.slice(path.lastIndexOf("/") + 1));

/**
 * The API's Location.
 * @param {string} path
 */
export const locate = (path) => ({ path: readable(path), rawPath: btoa(binary(path)) });

/** @type {(path: string, rest: Record<string, string>) => string} */
export const queryFor = (path, rest) => `path=${path}&${new URLSearchParams(rest)}`;

/** @type {(session: string, tab?: string, query?: Record<string, string>) => string} */
export function sessionLink(session, tab = "timeline", query = {}) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/sessions/${encodeURIComponent(session)}/${tab}${search && `?${search}`}`;
}
