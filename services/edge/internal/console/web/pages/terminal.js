// Joins a shell's WebSocket to the frame that draws it.

import { key } from "../lib/api.js";
import { h, show } from "../lib/dom.js";
import { capital } from "../lib/format.js";
import { button, empty } from "../lib/widgets.js";

/** The edge takes messages of up to 32 KiB. */
const maxMessage = 16 << 10;

/** @param {SessionView} view */
export function terminalTab({ session, signal }) {
  const element = h("div", { class: "stack" });

  function open() {
    const screen = h("iframe", { class: "screen", title: "Terminal", src: "terminal/frame.html", sandbox: "allow-scripts" });
    const status = h("span", { class: "muted", role: "status" }, "Starting. A policy may hold this for approval.");
    const shell = new AbortController();
    const restart = button("New shell", () => {
      shell.abort();
      open();
    });
    show(element, h("div", { class: "toolbar" }, status, restart), screen);
    connect(session().id, screen, AbortSignal.any([signal, shell.signal]), (text) => show(status, text), () => restart.focus());
  }

  // Require a click, since any page can open this address.
  show(element, empty("A shell in this session", "It wakes the session, and keeps it awake until you leave this session's page.", h("br"), button("Open a shell", open, "primary")));
  return element;
}

/** @type {(session: string, screen: HTMLIFrameElement, signal: AbortSignal, say: (text: Child) => void, leave: () => void) => void} */
function connect(session, screen, signal, say, leave) {
  const socket = new WebSocket(new URL("api/terminal", location.href.replace("http", "ws")));
  socket.binaryType = "arraybuffer";
  const opened = new Promise((resolve) => socket.addEventListener("open", resolve));
  /** @param {string | Uint8Array<ArrayBuffer>} data */
  const send = (data) => opened.then(() => socket.readyState === WebSocket.OPEN && socket.send(data));
  let [greeted, begun, ending] = [false, false, "The connection was lost."];

  addEventListener("message", (/** @type {MessageEvent<FrameMessage>} */ { source, data: { size, typed, shown, leave: left } }) => {
    if (source !== screen.contentWindow) return;
    if (size) send(JSON.stringify(greeted ? { size } : { size, session, key: key.get() }));
    greeted = true;
    for (let at = 0; typed && at < typed.length; at += maxMessage) send(typed.slice(at, at + maxMessage));
    if (shown) send(JSON.stringify({ shown }));
    if (left) leave();
  }, { signal });

  socket.onmessage = ({ data }) => {
    if (typeof data === "string") {
      const { exit, error } = JSON.parse(data);
      ending = error ? capital(error.message) : `The shell ended with code ${exit}.`;
      return;
    }
    if (!begun) say(["Connected. ", h("kbd", {}, "F6"), " or ", h("kbd", {}, "Ctrl+]"), " moves the focus out."]);
    begun = true;
    screen.contentWindow?.postMessage(data, "*", [data]);
  };
  socket.onclose = () => say(h("strong", {}, ending));
  signal.addEventListener("abort", () => socket.close());
}
