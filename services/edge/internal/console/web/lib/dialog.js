import { h, show } from "./dom.js";
import { problem, toast } from "./widgets.js";
import { messageOf } from "./format.js";

/**
 * Asks the user to confirm an action. The dialog stays open until the action succeeds.
 * @param {{title: string, body: Child, verb: string, danger?: boolean}} question
 * @param {(field: (name: string) => string) => Promise<unknown>} act
 */
export function ask({ title, body, verb, danger }, act) {
  const outcome = h("div");
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const submit = h("button", { class: danger ? "danger solid" : "primary" }, verb);
  const form = h("form", { onsubmit }, h("h2", { id: "question" }, title), body, outcome, h("div", { class: "actions" }, cancel, submit));
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-labelledby": "question", onclose: () => dialog.remove() }, form);

  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (submit.ariaDisabled) return;
    const fields = new FormData(form);
    submit.ariaDisabled = "true";
    cancel.textContent = "Hide";
    show(outcome, h("p", { class: "loading", role: "status" }, "Working…"));
    try {
      await act((name) => String(fields.get(name) ?? "").trim());
      dialog.close();
    } catch (error) {
      if (dialog.open) show(outcome, problem(error));
      else toast(messageOf(error), "bad");
    }
    submit.ariaDisabled = null;
    cancel.textContent = "Cancel";
  }

  document.body.append(dialog);
  dialog.showModal();
}

/** @type {(label: string, attributes: import("./dom.js").Attributes) => HTMLElement} */
export const field = (label, attributes) =>
  h("label", { class: attributes.type === "checkbox" ? "check" : "field" }, h("span", {}, label), h("input", { autocomplete: "off", spellcheck: "false", ...attributes }));
