import { call, fewAtATime } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capital, clock, moment, titleOf, word } from "../lib/format.js";
import { pagedList } from "../lib/live.js";
import { sessionLink } from "../lib/paths.js";
import { badge, empty, heading, select, table } from "../lib/widgets.js";

const kinds = { LOOKUP: "Lookups", CONNECT: "Connections", REQUEST: "Requests", TOOL_CALL: "Tool calls" };

/** @param {View} view */
export const egressPage = ({ signal }) => [heading("Egress", "What sessions have tried to reach, and what the gateway decided."), egressLog(signal, "")];

/** @type {(signal: AbortSignal, session: string) => Child} */
export function egressLog(signal, session) {
  const host = h("input", { type: "search", "aria-label": "Host", placeholder: "A host's whole name", oninput: () => list.restart() });
  const verdict = select("Verdict", { "": "Any verdict", VERDICT_ALLOW: "Allowed", VERDICT_DENY: "Denied", VERDICT_ASK: "Held" }, () => list.restart());
  const kind = select("Kind", { "": "Any kind", ...kinds }, () => list.restart());

  /** @type {Map<string, string>} */
  const titles = new Map();

  /** @type {ReturnType<typeof pagedList<AuditRecord>>} */
  const list = pagedList({
    signal, seconds: 3,
    async read(pageToken, signal) {
      const actions = (kind.value ? [kind.value] : [...Object.keys(kinds), "GAP"]).map((name) => `AUDIT_ACTION_${name}`);
      const request = { session, pageToken, pageSize: 50, newestFirst: true, actions, host: host.value.trim().toLowerCase(), verdict: verdict.value || undefined };
      const { records, nextPageToken } = await call("AuditService/ListAuditRecords", request, { signal });
      if (!session) await readTitles(titles, records, signal);
      // An allowed lookup lets nothing out, and comes before nearly every connection.
      return [records.filter((record) => kind.value || record.action !== "AUDIT_ACTION_LOOKUP" || record.decision?.verdict !== "VERDICT_ALLOW"), nextPageToken];
    },
    draw: (records) => table(["Time", "Verdict", "Kind?", "Destination", ...(session ? [] : ["Session?"])], records.map((record) => row(record, titles.get(record.sessionId)))),
    none: () => (host.value || verdict.value || kind.value ? empty("No record matches") : empty("No traffic yet", "Every lookup, connection and request is listed here.")),
  });
  return [h("div", { class: "filters" }, host, verdict, kind), list.element];
}

/** @type {(titles: Map<string, string>, records: AuditRecord[], signal: AbortSignal) => Promise<unknown>} */
function readTitles(titles, records, signal) {
  const unknown = [...new Set(records.map(({ sessionId }) => sessionId))].filter((id) => !titles.has(id));
  return fewAtATime(unknown, async (id) => {
    // A record may have no session, or one that has been deleted.
    const found = id ? await call("SessionService/GetSession", { session: id }, { signal }).catch(() => signal.throwIfAborted()) : undefined;
    titles.set(id, found ? titleOf(found.session) : id);
  });
}

/** @type {Record<string, [string, import("../lib/widgets.js").Tone]>} */
const verdicts = { VERDICT_ALLOW: ["allowed", "good"], VERDICT_DENY: ["denied", "bad"], VERDICT_ASK: ["held", "warn"] };

/** @type {(record: AuditRecord, title: string | undefined) => {key: string, cells: Child[]}} */
function row(record, title) {
  const { time, decision, method, host, port, path, queryNames, tool, secrets, sessionId } = record;
  const [verdict, tone] = verdicts[decision?.verdict ?? ""] ?? ["not known", "quiet"];
  const cells = [
    h("time", { title: moment(time) }, clock(time)),
    badge(verdict, tone),
    h("span", { class: "unbroken" }, capital(word(record.action, "AUDIT_ACTION"))),
    [
      h("code", {}, method && `${method} `, h("strong", {}, host), ![0, 80, 443].includes(port) && `:${port}`, path, queryNames.length > 0 && `?${queryNames.join("&")}`),
      tool && h("span", { class: "chip" }, `tool ${tool}`),
      secrets.map((name) => h("span", { class: "chip" }, `secret ${name}`)),
      h("div", { class: "muted small" }, record.error || decision?.reason || (decision && `rule: ${decision.rule}`)),
    ],
  ];
  if (title !== undefined) cells.push(h("a", { class: "unbroken", href: sessionLink(sessionId, "egress") }, title));
  return { key: Number(record.sequence) ? record.sequence : "", cells };
}
