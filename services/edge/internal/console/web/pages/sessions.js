import { call, fewAtATime } from "../lib/api.js";
import { ask, field } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { stateOf, titleOf } from "../lib/format.js";
import { pagedList, poll } from "../lib/live.js";
import { sessionLink } from "../lib/paths.js";
import { mayWork } from "../lib/roles.js";
import { button, chips, empty, heading, select, stateBadge, table, when } from "../lib/widgets.js";
import { readUsage, usageMeters } from "./usage.js";

const maxChips = 3;

/** @param {View} view */
export function sessionsPage({ caller, signal }) {
  const search = h("input", { type: "search", "aria-label": "Search", placeholder: "Name, id or label", oninput: () => list.restart() });
  const state = select("State", { "": "Any state", RUNNING: "Running", PAUSED: "Paused", SUSPENDED: "Suspended", FAILED: "Failed" }, () => list.restart());
  /** @type {Map<string, Usage | undefined>} */
  let usage = new Map();

  /** @type {ReturnType<typeof pagedList<Session>>} */
  const list = pagedList({
    signal, seconds: 2,
    async read(pageToken, signal) {
      const wanted = search.value.trim().toLowerCase();
      const request = { pageToken, pageSize: wanted ? 100 : 25, states: state.value ? [`SESSION_STATE_${state.value}`] : [] };
      const { sessions, nextPageToken } = await call("SessionService/ListSessions", request, { signal });
      return [sessions.filter((session) => searchedText(session).includes(wanted)), nextPageToken];
    },
    draw(sessions) {
      if (sessions.some(({ id }) => !usage.has(id))) queueMicrotask(measure);
      return table(["Session", "State", "CPU?", "Memory?", "Disk?", "Template?", "Created?"],
        sessions.map((session) => row(session, stateOf(session) === "running" ? usage.get(session.id) : undefined)));
    },
    none: () => (search.value || state.value ? empty("No session matches") : empty("No sessions yet", "They appear here as ", h("code", {}, "coppice create"), " or an agent makes them.")),
  });

  const measure = poll(signal, 4, async (signal) => {
    usage = new Map(list.items().map(({ id }) => [id, usage.get(id)]));
    await fewAtATime(list.items(), async (session) => {
      const used = await readUsage(session, signal);
      if (!signal.aborted) usage.set(session.id, used);
    });
    if (list.items().length) list.redraw();
  }, () => {});

  return [
    heading("Sessions", "Newest first. Looking wakes none of them.", mayWork(caller) && button("New session", create, "primary")),
    h("div", { class: "filters" }, search, state),
    list.element,
  ];
}

/** @param {Session} session */
function searchedText({ id, name, project, user, labels }) {
  return [id, name, project, user, ...Object.entries(labels).map((label) => label.join("="))].join("\n").toLowerCase();
}

/** @type {(session: Session, used: Usage | undefined) => {key: string, cells: Child[]}} */
function row(session, used) {
  const labels = chips(session.labels);
  const about = [session.name && session.id, session.parentSessionId && "fork", session.project].filter(Boolean).join(" · ");
  const title = [
    h("a", { class: "title", href: sessionLink(session.id) }, titleOf(session)),
    h("div", { class: "about muted small" }, about && h("span", {}, about), labels.slice(0, maxChips), labels.length > maxChips && ` +${labels.length - maxChips}`),
  ];
  return { key: session.id, cells: [title, stateBadge(session), ...usageMeters(session, used), h("span", { class: "clipped" }, session.template), when(session.createTime)] };
}

function create() {
  const body = [
    field("Name", { name: "name", placeholder: "Optional" }),
    field("Template", { name: "template", value: "base" }),
    field("Hosts that it may reach", { name: "allow", placeholder: "pypi.org, *.pythonhosted.org" }),
  ];
  ask({ title: "New session", body, verb: "Create" }, async (value) => {
    const allow = value("allow").split(/[\s,]+/).filter(Boolean).map((host) => ({ host }));
    const { session } = await call("SessionService/CreateSession", { name: value("name"), template: value("template"), egress: { allow } });
    location.hash = sessionLink(session.id);
  });
}
