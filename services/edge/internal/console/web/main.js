// Signs in, and shows the page that the address names.

import { call, key } from "./lib/api.js";
import { h, show } from "./lib/dom.js";
import { button, empty, problem } from "./lib/widgets.js";
import { applyTheme, frame } from "./frame.js";
import { approvalsPage } from "./pages/approvals.js";
import { egressPage } from "./pages/egress.js";
import { nodesPage } from "./pages/nodes.js";
import { sessionPage } from "./pages/session.js";
import { sessionsPage } from "./pages/sessions.js";
import { offerLink, redeem, signInPage } from "./pages/sign-in.js";

/** @type {Map<string, (view: View) => Child>} */
const sections = new Map([["sessions", sessionsPage], ["approvals", approvalsPage], ["egress", egressPage], ["nodes", nodesPage]]);
const app = /** @type {HTMLElement} */ (document.getElementById("app"));

let signedIn = new AbortController();

function address() {
  const [path = "", search] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, session = "", tab] = path.split("/");
  return { section: section || "sessions", session, tab: tab || "timeline", query: new URLSearchParams(search) };
}

/** Takes a link's code out of the address, and so out of the history. */
function takeCode() {
  const { section, query } = address();
  if (section !== "sign-in") return "";
  history.replaceState(null, "", "#/sessions");
  return query.get("code") ?? "";
}

/** @type {(notice?: string) => Promise<void>} */
async function start(notice) {
  signedIn.abort();
  const { signal } = (signedIn = new AbortController());
  const code = takeCode();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  try {
    // Without `as`, an expired key would restart this and lose the code.
    const known = key.get() ? await call("KeyService/GetCaller", {}, { as: key.get() }).catch(unlessEnded) : undefined;
    if (code && !known) return await redeem(code).then(() => start(), (error) => show(app, signInPage(start, error)));
    if (signal.aborted) return;
    if (!known) return show(app, signInPage(start, notice));
    browse(known.caller, signal);
    if (code) offerLink(known.caller, code, start);
  } catch (error) {
    show(app, h("main", { class: "sign-in stack" }, problem(error), button("Try again", () => start())));
  } finally {
    addEventListener("hashchange", () => address().section === "sign-in" && start(), { signal });
  }
}

/** @param {{code?: string}} error */
function unlessEnded(error) {
  if (error.code !== "Unauthenticated") throw error;
  return undefined;
}

/** @type {(caller: Caller, life: AbortSignal) => void} */
function browse(caller, life) {
  const { element, main, mark } = frame(caller, life);
  let visit = new AbortController();
  /** @type {ReturnType<typeof sessionPage> | undefined} */
  let open;

  function route() {
    const { section, session, tab, query } = address();
    if (section === "sign-in") return;
    // A session's page stays while its tabs change, and with it the shell.
    if (open?.id === session) return open.showTab(tab, query);
    visit.abort();
    visit = new AbortController();
    const view = { caller, query, signal: AbortSignal.any([life, visit.signal]) };
    open = section === "sessions" && session ? sessionPage(view, session) : undefined;
    open?.showTab(tab, query);
    show(main, open?.element ?? sections.get(section)?.(view) ?? empty("There is no such page", h("a", { href: "#/sessions" }, "See the sessions")));
    mark(section);
  }

  show(app, element);
  route();
  addEventListener("hashchange", () => {
    const before = open;
    route();
    if (!open || open !== before) main.focus();
  }, { signal: life });
}

applyTheme();
key.watch(() => start("You are signed out."));
start();
