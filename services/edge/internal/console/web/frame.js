// The layout around every page: the navigation and the signed-in user.

import { call, key } from "./lib/api.js";
import { h, update } from "./lib/dom.js";
import { capital, word } from "./lib/format.js";
import { poll } from "./lib/live.js";
import { seesNodes } from "./lib/roles.js";
import { button, icon, select, toast } from "./lib/widgets.js";

const storedTheme = "coppice.theme";
const maxCounted = 99;
const hiddenSeconds = 10;

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(storedTheme) ?? "";
}

function themePicker() {
  const picker = select("Theme", { "": "System theme", light: "Light", dark: "Dark" }, () => {
    localStorage.setItem(storedTheme, picker.value);
    applyTheme();
  });
  picker.value = localStorage.getItem(storedTheme) ?? "";
  return picker;
}

/** @param {Caller} caller */
async function signOut(caller) {
  await call("KeyService/RevokeKey", { keyId: caller.keyId }, { signal: AbortSignal.timeout(5000) })
    .catch(() => toast("This browser has forgotten its key, but could not revoke it. It ends within twelve hours.", "bad"));
  key.forget();
}

/** @type {(caller: Caller, signal: AbortSignal) => {element: HTMLElement, main: HTMLElement, mark: (section: string) => void}} */
export function frame(caller, signal) {
  const main = h("main", { tabindex: -1 });
  const links = h("nav", { "aria-label": "Main" });
  const sections = /** @type {const} */ (["sessions", "approvals", "egress", "nodes"]).filter((name) => name !== "nodes" || seesNodes(caller));
  let [current, waiting] = ["", ""];

  function draw() {
    update(links, sections.map((name) => h("a", { href: `#/${name}`, "aria-current": name === current && "page" },
      icon(name), capital(name), name === "approvals" && waiting && h("span", { class: "count" }, waiting))));
    document.title = `${waiting && `(${waiting}) `}${capital(current)} · Coppice`;
  }

  const recount = poll(signal, 3, async (signal) => {
    const { approvals } = await call("ApprovalService/ListApprovals", { state: "APPROVAL_STATE_PENDING", pageSize: maxCounted + 1 }, { signal });
    waiting = approvals.length > maxCounted ? `${maxCounted}+` : String(approvals.length || "");
    draw();
  }, () => {
    waiting = "?";
    draw();
  });
  addEventListener("decided", recount, { signal });
  // A background tab still shows its title.
  const timer = setInterval(() => document.hidden && recount(), hiddenSeconds * 1000);
  signal.addEventListener("abort", () => clearInterval(timer));

  const element = h("div", { class: "frame" },
    button("Skip to the page", () => main.focus(), "skip"),
    h("aside", {},
      h("div", { class: "brand" }, h("img", { src: "logo.svg", alt: "" }), "Coppice"),
      links,
      h("div", { class: "account" },
        h("div", { class: "who" }, h("strong", {}, caller.user || caller.keyName),
          h("span", { class: "muted" }, `${capital(word(caller.role, "ROLE"))} in ${caller.organisation}${caller.project && ` / ${caller.project}`}`)),
        themePicker(), button("Sign out", () => signOut(caller)))),
    main);
  return {
    element, main,
    mark(section) {
      current = section;
      draw();
    },
  };
}
