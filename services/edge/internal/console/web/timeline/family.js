// Reads a session's family: its ancestors, and all their forks.

import { call, fewAtATime, hasCode, pages } from "../lib/api.js";

export const maxRelatives = 100;

/** @param {unknown} error */
function unlessDeleted(error) {
  if (!hasCode(error, "NotFound")) throw error;
  return undefined;
}

/** @type {(id: string, signal: AbortSignal) => Promise<Session | undefined>} */
const readSession = (id, signal) => call("SessionService/GetSession", { session: id }, { signal }).then(({ session }) => session, unlessDeleted);

/**
 * The session is read first, so that its head is among the snapshots.
 * @type {(id: string, signal: AbortSignal) => Promise<Relative | undefined>}
 */
export async function readRelative(id, signal) {
  const session = await readSession(id, signal);
  return session && withSnapshots(session, signal);
}

/** @type {(session: Session, signal: AbortSignal) => Promise<Relative | undefined>} */
async function withSnapshots(session, signal) {
  const listed = await Array.fromAsync(pages("SnapshotService/ListSnapshots", { session: session.id }, { signal })).catch(unlessDeleted);
  return listed && { session, snapshots: listed.flatMap((page) => page.snapshots) };
}

/**
 * The nearest come first, for a family that is over the limit.
 * @type {(id: string, signal: AbortSignal) => Promise<Relative[]>}
 */
export async function readFamily(id, signal) {
  /** @type {Map<string, Session>} */
  const found = new Map();
  for (let next = id; next && found.size < maxRelatives; ) {
    const session = await readSession(next, signal);
    if (session) found.set(session.id, session);
    next = session?.parentSessionId ?? "";
  }
  // Iterating a map also visits entries that are added meanwhile.
  for (const parentSessionId of found.keys()) {
    if (found.size >= maxRelatives) break;
    for await (const { sessions } of pages("SessionService/ListSessions", { parentSessionId }, { signal })) {
      for (const fork of sessions) if (found.size < maxRelatives) found.set(fork.id, fork);
    }
  }
  const family = await fewAtATime([...found.values()], (session) => withSnapshots(session, signal));
  return family.filter((relative) => relative !== undefined);
}
