// One session: its state and usage, above its tabs.

import { call, hasCode } from "../lib/api.js";
import { h, show, update } from "../lib/dom.js";
import { capital, count, span, stateOf, titleOf, word } from "../lib/format.js";
import { poll } from "../lib/live.js";
import { sessionLink } from "../lib/paths.js";
import { mayWork } from "../lib/roles.js";
import { empty, loading, problem, stateBadge } from "../lib/widgets.js";
import { timelineTab } from "../timeline/timeline.js";
import { lifecycleButtons } from "./actions.js";
import { detailsTab } from "./details.js";
import { egressLog } from "./egress.js";
import { filesTab } from "./files.js";
import { terminalTab } from "./terminal.js";
import { readUsage, usageMeters } from "./usage.js";

/** @type {Map<string, (view: SessionView) => Child>} */
const tabs = new Map(Object.entries({
  timeline: timelineTab,
  terminal: () => null,
  files: filesTab,
  egress: (/** @type {SessionView} */ view) => egressLog(view.signal, view.session().id),
  details: detailsTab,
}));

/** @type {(view: View, id: string) => {id: string, element: HTMLElement, showTab: (name: string, query: URLSearchParams) => void}} */
export function sessionPage(view, id) {
  const [failure, summary, content] = [h("div"), h("div", { class: "stack" }, loading()), h("div", { class: "stack", tabindex: -1 })];
  const links = h("nav", { class: "tabs", "aria-label": "Session" });
  // A frame that is taken out of the page loses its screen, so the terminal is only hidden.
  const terminal = h("div", { hidden: true });
  const element = h("div", { class: "stack" }, failure, summary, heldNotice(id, view.signal), links, content, terminal);
  let [tab, query, visit] = ["", view.query, new AbortController()];
  /** @type {Session | undefined} */
  let session;
  /** @type {Usage | undefined} */
  let used;

  const refresh = poll(view.signal, 2, async (signal) => {
    const first = !session;
    ({ session } = await call("SessionService/GetSession", { session: session?.id ?? id, live: true }, { signal }));
    if (stateOf(session) !== "running") used = undefined;
    show(failure);
    update(summary, summarise(session, used, view.caller, refresh));
    if (first) drawTab();
    const measured = await readUsage(session, signal);
    if (!signal.aborted) update(summary, summarise(session, (used = measured), view.caller, refresh));
  }, (error) => {
    if (hasCode(error, "NotFound")) {
      visit.abort();
      show(element, empty("There is no such session", "It may have been deleted. ", h("a", { href: "#/sessions" }, "See the sessions")));
    } else {
      update(failure, problem(error));
    }
  });

  function drawTab() {
    if (!session) return;
    const known = session;
    const offered = [...tabs.keys()].filter((name) => name !== "terminal" || mayWork(view.caller));
    update(links, offered.map((name) => h("a", { href: sessionLink(id, name), "aria-current": name === tab && "page" }, capital(name))));
    visit.abort();
    visit = new AbortController();
    const whole = { ...view, query, refresh, session: () => session ?? known };
    const hadFocus = content.contains(document.activeElement);
    show(content, offered.includes(tab) ? tabs.get(tab)?.({ ...whole, signal: AbortSignal.any([view.signal, visit.signal]) }) : empty("There is no such tab"));
    if (hadFocus) content.focus({ preventScroll: true });
    terminal.hidden = tab !== "terminal" || !offered.includes(tab);
    if (!terminal.hidden && !terminal.firstChild) show(terminal, terminalTab(whole));
  }

  return {
    id, element,
    showTab(name, search) {
      [tab, query] = [name, search];
      drawTab();
    },
  };
}

/**
 * Says why a session, or its shell, seems to hang.
 * @type {(session: string, signal: AbortSignal) => HTMLElement}
 */
function heldNotice(session, signal) {
  const element = h("div");
  poll(signal, 3, async (signal) => {
    const { approvals: { length } } = await call("ApprovalService/ListApprovals", { session, state: "APPROVAL_STATE_PENDING" }, { signal });
    update(element, length > 0 && h("div", { class: "notice" }, `${count(length, "request")} ${length === 1 ? "waits" : "wait"} for approval.`, h("a", { href: "#/approvals" }, "Open the inbox")));
  }, () => show(element));
  return element;
}

/** @type {(session: Session, used: Usage | undefined, caller: Caller, refresh: () => Promise<void>) => Child} */
function summarise(session, used, caller, refresh) {
  const [cpu, memory, disk] = usageMeters(session, used);
  const reason = [session.stateReason, session.snapshotProblem].filter(Boolean).map(capital).join(". ");
  return [
    h("header", { class: "heading" },
      h("div", {},
        h("h1", {}, h("a", { class: "crumb", href: "#/sessions" }, "Sessions"), h("span", {}, titleOf(session)), stateBadge(session)),
        h("p", { class: "muted" }, [session.name && session.id, session.template, session.project].filter(Boolean).join(" · "))),
      h("div", { class: "actions" }, mayWork(caller) && lifecycleButtons(session, refresh))),
    h("div", { class: "card tiles" }, Object.entries({ CPU: cpu, Memory: memory, Disk: disk, Activity: activity(session) })
      .map(([name, value]) => h("div", {}, h("div", { class: "label" }, name), value))),
    reason && h("div", { class: stateOf(session) === "failed" ? "notice bad" : "notice" }, reason),
  ];
}

/** @param {Session} session */
function activity(session) {
  /** @type {Record<string, string>} */
  const reasons = {
    cpu: "computing", client: "a client is attached", request: "a request is in flight", disk: "writing to its disk",
    traffic: "sending output or data", timer: "waiting for a timer", connection: "waiting on a connection", process: "a process may be working",
  };
  if (!session.activity) return h("span", { class: "muted" }, stateOf(session) === "running" ? "Not known" : "None");
  const awake = session.activity.awakeReasons.map((reason) => word(reason, "AWAKE_REASON")).map((reason) => reasons[reason] ?? reason);
  return capital(awake.join(", ")) || `Idle for ${span(parseFloat(session.activity.idleFor ?? "0"))}`;
}
