import { call } from "../lib/api.js";
import { ask, field } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { bytes, capital, word } from "../lib/format.js";
import { pagedList } from "../lib/live.js";
import { sessionLink } from "../lib/paths.js";
import { mayDecide } from "../lib/roles.js";
import { badge, button, empty, facts, heading, toast, when } from "../lib/widgets.js";

const states = { pending: "Waiting", approved: "Approved", denied: "Denied", expired: "Expired" };

/** @param {View} view */
export function approvalsPage({ caller, query, signal }) {
  const state = Object.keys(states).find((name) => name === query.get("state")) ?? "pending";
  const list = pagedList({
    signal, seconds: 2,
    async read(pageToken, signal) {
      // All pending requests are on one page, or a new request would push the oldest off its top.
      const request = { pageToken, pageSize: state === "pending" ? 1000 : 25, state: `APPROVAL_STATE_${state.toUpperCase()}` };
      const { approvals, nextPageToken } = await call("ApprovalService/ListApprovals", request, { signal });
      return [approvals, nextPageToken];
    },
    // A new request goes last, so that it never slides under a pointer that is about to approve.
    draw: (/** @type {Approval[]} */ approvals) => (state === "pending" ? approvals.toReversed() : approvals).map((one) => card(one, mayDecide(caller))),
    none: () => (state === "pending" ? empty("Nothing is waiting", "When a policy answers “ask”, the request is held here until somebody decides.") : empty(`No ${state} requests`)),
  });
  addEventListener("decided", list.refresh, { signal });
  return [
    heading("Approvals", mayDecide(caller) ? "Requests that a policy holds for a person." : "Requests that a policy holds. It takes an approver or an admin to decide."),
    h("nav", { class: "tabs", "aria-label": "Approvals" },
      Object.entries(states).map(([name, text]) => h("a", { href: `#/approvals?state=${name}`, "aria-current": name === state && "page" }, text))),
    list.element,
  ];
}

/** @param {Party | undefined} party */
const nameOf = (party) => party && (party.user || party.keyName);

/** @type {(approval: Approval, decides: boolean) => HTMLElement} */
function card(approval, decides) {
  const { id, request, decision, sessionId, sessionName, forSession } = approval;
  const state = word(approval.state, "APPROVAL_STATE");
  /** @type {Record<string, import("../lib/widgets.js").Tone>} */
  const tones = { pending: "warn", approved: "good", denied: "bad" };
  const unused = state === "approved" && !forSession && !approval.useTime;
  const withdrawable = unused || (state === "approved" && forSession);
  return h("article", { class: "card approval", "data-key": id, "aria-label": request.summary },
    h("header", {}, badge(word(request.kind, "HELD_KIND"), tones[state] ?? "quiet"), h("h2", {}, h("code", {}, request.summary)), h("span", { class: "muted" }, when(approval.createTime))),
    h("div", { class: "held" },
      facts({
        Session: sessionId && h("a", { href: sessionLink(sessionId) }, sessionName || sessionId),
        Project: approval.project,
        "Asked by": nameOf(approval.requester) ?? "A program in the sandbox",
        Why: capital(decision?.reason ?? ""),
        Rule: decision && `${decision.rule}${decision.ceiling ? ", of the ceiling" : ""}`,
        Expires: (state === "pending" || unused) && when(approval.expireTime),
        [capital(state)]: approval.decider && [`By ${nameOf(approval.decider)}, `, when(approval.decideTime), state === "approved" && (forSession ? ", for the session" : ", once")],
        Used: unused && "Not yet: it waits for the agent's retry",
        Reason: approval.reason,
      }),
      h("div", { class: "stack tight" }, request.details.map(({ name, text, omittedBytes }) => h("div", {},
        h("div", { class: "label" }, capital(name)), h("pre", {}, text),
        Number(omittedBytes) > 0 && h("div", { class: "notice" }, `${bytes(omittedBytes)} more are not shown.`))))),
    decides && (state === "pending" || withdrawable) && h("footer", { class: "actions" }, withdrawable ? button("Withdraw", () => deny(approval, "Withdraw"), "danger") : [
      // The second half of a double click may land on the request that has moved up.
      button("Approve once", (clicks) => clicks < 2 && decide("Approve", { id }, "Approved once."), "primary"),
      sessionId && request.scopes.length > 0 && button("Approve for the session", () => approveForSession(approval)),
      button("Deny", () => deny(approval, "Deny"), "danger"),
    ]));
}

/** @type {(verb: "Approve" | "Deny", request: object, done: string) => Promise<void>} */
async function decide(verb, request, done) {
  await call(`ApprovalService/${verb}`, request).finally(() => dispatchEvent(new Event("decided")));
  toast(done);
}

/** @param {Approval} approval */
function approveForSession({ id, request, sessionName, sessionId }) {
  const body = [
    h("p", {}, `For as long as ${sessionName || sessionId} lasts, this goes ahead unasked. Its forks still ask.`),
    h("ul", {}, request.scopes.map((scope) => h("li", {}, scope))),
    field("Reason, for the audit log", { name: "reason", placeholder: "Optional" }),
  ];
  ask({ title: "Approve for the session?", body, verb: "Approve" }, (value) => decide("Approve", { id, forSession: true, reason: value("reason") }, "Approved for the session."));
}

/** @type {(approval: Approval, verb: "Deny" | "Withdraw") => void} */
function deny({ id, request }, verb) {
  const body = [h("p", {}, h("code", {}, request.summary)), field("Reason, which the agent receives", { name: "reason", required: true })];
  ask({ title: `${verb} this?`, body, verb, danger: true }, (value) => decide("Deny", { id, reason: value("reason") }, verb === "Deny" ? "Denied." : "Withdrawn."));
}
