// The actions on a session.

import { call } from "../lib/api.js";
import { ask, field } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { count, moment, stateOf, titleOf } from "../lib/format.js";
import { sessionLink } from "../lib/paths.js";
import { button, toast } from "../lib/widgets.js";

/** Makes the timeline reload. */
const historyChanged = () => dispatchEvent(new Event("history"));

/** @param {Snapshot} snapshot */
export const hasMemory = (snapshot) => snapshot.kind === "SNAPSHOT_KIND_FULL";

/** @type {(session: Session, refresh: () => Promise<void>) => Child} */
export function lifecycleButtons(session, refresh) {
  /** @param {"Pause" | "Resume" | "Suspend" | "Restore"} verb */
  const step = (verb) => button(verb, () => call(`SessionService/${verb}Session`, { session: session.id }).then(historyChanged).finally(refresh));
  const state = stateOf(session);
  return [
    state === "running" && step("Pause"),
    state === "paused" && step("Resume"),
    ["suspended", "failed"].includes(state) && step("Restore"),
    ["running", "paused"].includes(state) && [step("Suspend"), button("Snapshot", () => snapshot(session))],
    button("Fork", () => fork(session)),
    button("Delete", () => remove(session), "danger"),
  ];
}

/** @param {Session} session */
function snapshot(session) {
  const body = [field("Name", { name: "name", placeholder: "Optional" }), field("With memory, so that processes come back too", { name: "full", type: "checkbox", checked: true })];
  ask({ title: `Snapshot ${titleOf(session)}`, body, verb: "Take snapshot" }, async (value) => {
    await call("SnapshotService/CreateSnapshot", { session: session.id, name: value("name"), kind: value("full") ? "SNAPSHOT_KIND_FULL" : "SNAPSHOT_KIND_DISK" });
    toast("The snapshot is taken.");
    historyChanged();
  });
}

/** @type {(session: Session, from?: Snapshot) => void} */
export function fork(session, from) {
  const body = [
    h("p", {}, from ? `The copies start as it was at ${moment(from.createTime)}, ${hasMemory(from) ? "with its processes" : "booted from the disk"}.` : "The copies start as it is now."),
    field("Copies", { name: "count", type: "number", min: 1, max: 100, value: 1, required: true }),
  ];
  ask({ title: `Fork ${titleOf(session)}`, body, verb: "Fork" }, async (value) => {
    const { sessions } = await call("SessionService/ForkSession", { session: session.id, snapshot: from?.id, count: Number(value("count")) });
    toast([`Made ${count(sessions.length, "fork")}. `, sessions[0] && h("a", { href: sessionLink(sessions[0].id) }, sessions.length > 1 ? "Open the first" : "Open it")]);
    historyChanged();
  });
}

/** @type {(session: Session, to: Snapshot) => void} */
export function rollBack(session, to) {
  const body = [
    h("p", {}, `It goes back to ${moment(to.createTime)}. `, hasMemory(to) ? "Its processes carry on from there." : "That snapshot has no memory, so every process ends."),
    h("p", { class: "muted" }, "What it leaves behind is snapshotted first, and stays in the timeline."),
  ];
  ask({ title: `Roll back ${titleOf(session)}?`, body, verb: "Roll back" }, async () => {
    await call("SessionService/RollbackSession", { session: session.id, snapshot: to.id });
    toast(`Rolled back ${titleOf(session)}.`);
    historyChanged();
  });
}

/** @param {Session} session */
function remove(session) {
  const body = h("p", {}, "Its files, memory and snapshots are gone for good. Its forks stay.");
  ask({ title: `Delete ${titleOf(session)}?`, body, verb: "Delete", danger: true }, async () => {
    await call("SessionService/DeleteSession", { session: session.id });
    toast(`Deleted ${titleOf(session)}.`);
    location.hash = "#/sessions";
  });
}
