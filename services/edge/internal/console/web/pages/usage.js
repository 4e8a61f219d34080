import { call } from "../lib/api.js";
import { bytes, count, stateOf } from "../lib/format.js";
import { meter } from "../lib/widgets.js";

/**
 * Returns undefined for a session that sleeps, or is slow to answer.
 * @type {(session: Session, signal: AbortSignal) => Promise<Usage | undefined>}
 */
export async function readUsage(session, signal) {
  if (stateOf(session) !== "running") return undefined;
  return call("SessionService/GetSessionUsage", { session: session.id }, { signal: AbortSignal.any([signal, AbortSignal.timeout(3000)]) }).catch(() => undefined);
}

/**
 * Processors, memory and disk.
 * @type {(session: Session, used: Usage | undefined) => HTMLElement[]}
 */
export function usageMeters({ size }, used) {
  const cpus = count(size.cpus, "CPU");
  return [
    meter(used?.cpus, size.cpus, used ? `${Math.round((100 * used.cpus) / size.cpus)}% of ${cpus}` : cpus),
    .../** @type {const} */ (["memoryBytes", "diskBytes"]).map((name) =>
      meter(used && Number(used[name]), Number(size[name]), used ? `${bytes(used[name])} of ${bytes(size[name])}` : bytes(size[name]))),
  ];
}
