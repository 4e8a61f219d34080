import { stream } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { capital, clock, moment, span, word } from "../lib/format.js";
import { poll } from "../lib/live.js";
import { sessionLink } from "../lib/paths.js";
import { chips, facts, loading, problem, table } from "../lib/widgets.js";

const maxEvents = 100;

/** @param {SessionView} view */
export function detailsTab({ session, signal }) {
  const [settings, history] = [h("div", { class: "card padded" }), h("div", {}, loading())];
  /** @type {SessionEvent[]} */
  let events = [];
  poll(signal, 3, async (signal) => {
    update(settings, describe(session()));
    for await (const { event } of stream("EventService/WatchEvents", { session: session().id, after: events[0]?.cursor }, { signal })) {
      events = [event, ...events.slice(0, maxEvents - 1)];
    }
    update(history, table(["Time", "Event", "About"], events.map(({ cursor, time, type, message, snapshotId }) => ({
      key: cursor,
      cells: [h("time", { title: moment(time) }, clock(time)), h("span", { class: "unbroken" }, capital(word(type, "EVENT_TYPE"))), message || h("code", { class: "muted" }, snapshotId)],
    }))));
  }, (error) => update(history, problem(error)));
  return h("div", { class: "halves" }, h("section", { class: "stack" }, h("h2", {}, "Settings"), settings), h("section", { class: "stack" }, h("h2", {}, "Latest events"), history));
}

/** @type {(duration: string | undefined, before: string) => string} */
const interval = (duration = "0", before) => (parseFloat(duration) ? `${before} ${span(parseFloat(duration))}` : "Never");

/** @param {Session} session */
function describe(session) {
  const { egress, ingress, idlePolicy, snapshotSchedule, parentSessionId } = session;
  const labels = chips(session.labels);
  return facts({
    Id: h("code", {}, session.id),
    Created: moment(session.createTime),
    "Forked from": parentSessionId && h("a", { href: sessionLink(parentSessionId) }, parentSessionId),
    Template: session.template,
    Project: session.project,
    User: session.user,
    Labels: labels.length > 0 && labels,
    Node: session.node,
    Isolation: session.isolation,
    "Allowed hosts": egress?.allow.map(({ host }) => host).join(", ") || "None",
    Secrets: egress?.secrets.join(", "),
    Policy: egress?.policy,
    "Public ports": ingress?.allPortsPublic ? "All" : ingress?.publicPorts.join(", ") || "None",
    "Disk snapshots": interval(snapshotSchedule?.diskInterval, "Every"),
    "Full snapshots": interval(snapshotSchedule?.fullInterval, "Every"),
    Undo: session.undo ? "Before each command" : "Off",
    "Pause when idle": interval(idlePolicy?.pauseAfter, "After"),
    "Suspend when idle": interval(idlePolicy?.suspendAfter, "After"),
    "Suspend at": session.suspendTime && moment(session.suspendTime),
    "Delete at": session.deleteTime && moment(session.deleteTime),
  });
}
