import { call, hasCode, key } from "../lib/api.js";
import { ask, field } from "../lib/dialog.js";
import { h, show } from "../lib/dom.js";
import { problem } from "../lib/widgets.js";

/** @param {string} code */
export async function redeem(code) {
  const { secret } = await call("KeyService/RedeemLogin", {}, { as: code }).catch((error) => {
    throw hasCode(error, "Unauthenticated") ? new Error("This link has been used, or is over an hour old.") : error;
  });
  key.set(secret);
}

/**
 * Any page can open a link, so a link never changes the signed-in user without confirmation.
 * @type {(caller: Caller, code: string, done: () => void) => void}
 */
export function offerLink(caller, code, done) {
  const body = h("p", {}, `You are signed in as ${caller.user || caller.keyName} in ${caller.organisation}. Use this link only if you know where it is from.`);
  ask({ title: "Sign in with this link?", body, verb: "Sign in" }, () => redeem(code).then(done));
}

/** @type {(done: () => void, notice?: string | Error) => HTMLElement} */
export function signInPage(done, notice) {
  document.title = "Sign in · Coppice";
  const outcome = h("div", {}, typeof notice === "string" ? h("div", { class: "notice", role: "status" }, notice) : notice && problem(notice));

  /** @param {SubmitEvent & {target: HTMLFormElement}} event */
  async function onsubmit(event) {
    event.preventDefault();
    try {
      // The pasted key is not kept, only the short-lived one that is made from it.
      const { code } = await call("KeyService/CreateLogin", {}, { as: String(new FormData(event.target).get("key")).trim() });
      await redeem(code);
      done();
    } catch (error) {
      show(outcome, problem(error));
    }
  }

  return h("main", { class: "sign-in" }, h("form", { class: "card padded stack", onsubmit },
    h("h1", { class: "brand" }, h("img", { src: "logo.svg", alt: "" }), "Sign in to Coppice"),
    h("p", { class: "muted" }, "Open the link that ", h("code", {}, "coppice console"), " prints, or paste a key."),
    field("API key", { name: "key", type: "password", required: true, autofocus: true, placeholder: "cpk_…" }),
    outcome,
    h("button", { class: "primary" }, "Sign in")));
}
