// Calls the public API through the edge.

// The key is in this origin's storage and not in a cookie, which sessions' pages could
// overwrite or make the browser send.
const stored = "coppice.key";

export const key = {
  get: () => localStorage.getItem(stored) ?? "",
  /** @param {string} secret */
  set: (secret) => localStorage.setItem(stored, secret),
  /** Notifies this tab, since the browser notifies only the others. */
  forget() {
    localStorage.removeItem(stored);
    dispatchEvent(new StorageEvent("storage", { key: stored }));
  },
  /** @param {() => void} changed */
  watch: (changed) => addEventListener("storage", (event) => event.key === stored && changed()),
};

export class ApiError extends Error {
  /** @param {{code: string, message: string}} problem */
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

/** @type {(error: unknown, code: string) => boolean} */
export const hasCode = (error, code) => error instanceof ApiError && error.code === code;

/** @typedef {{signal?: AbortSignal, as?: string}} Options `as` is a key to use in place of the stored one. */

/**
 * @param {string} path
 * @param {RequestInit & Options} options
 */
export async function send(path, { as, ...init }) {
  const secret = as ?? key.get();
  const headers = new Headers({ Authorization: `Bearer ${encodeURI(secret)}` });
  const response = await fetch(`api/${path}`, { ...init, headers, credentials: "omit" }).catch((error) => {
    throw init.signal?.aborted ? error : new ApiError({ code: "Unavailable", message: "Coppice cannot be reached" });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new ApiError(body?.error ?? { code: "Unknown", message: `the edge answered with status ${response.status}` });
  if (error.code === "Unauthenticated" && as === undefined && secret && secret === key.get()) key.forget();
  throw error;
}

/** @type {<Method extends keyof Responses>(method: Method, request?: object, options?: Options) => Promise<Responses[Method]>} */
export async function call(method, request = {}, options = {}) {
  const response = await send(method, { ...options, method: "POST", body: JSON.stringify(request) });
  return (await response.json()).result;
}

/** @type {<Method extends keyof Responses>(method: Method, request: object, options: Options) => AsyncGenerator<Responses[Method]>} */
export async function* stream(method, request, options) {
  const response = await send(method, { ...options, method: "POST", body: JSON.stringify(request) });
  let pending = "";
  for await (const text of response.body?.pipeThrough(new TextDecoderStream()) ?? []) {
    const lines = (pending + text).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines) {
      const { result, error } = JSON.parse(line);
      if (error) throw new ApiError(error);
      yield result;
    }
  }
}

/** @type {<Method extends keyof Responses>(method: Method, request: object, options: Options) => AsyncGenerator<Responses[Method]>} */
export async function* pages(method, request, options) {
  let pageToken = "";
  do {
    const page = await call(method, { pageSize: 1000, ...request, pageToken }, options);
    yield page;
    pageToken = "nextPageToken" in page ? String(page.nextPageToken) : "";
  } while (pageToken);
}

/** @type {<Item, Result>(items: Item[], each: (item: Item) => Promise<Result>) => Promise<Result[]>} */
export async function fewAtATime(items, each) {
  // A browser opens at most six connections to a host, so keep some free for clicks.
  const results = [];
  for (let at = 0; at < items.length; at += 3) results.push(...(await Promise.all(items.slice(at, at + 3).map(each))));
  return results;
}
