// Draws a terminal. It runs with no origin, and speaks only to the page around it.

import { FitAddon } from "../third_party/xterm/addon-fit.mjs";
import { Terminal } from "../third_party/xterm/xterm.mjs";

const page = new URL(location.href).origin;
/** @param {FrameMessage} message */
const tell = (message) => parent.postMessage(message, page);

const terminal = new Terminal({
  fontFamily: 'ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace',
  fontSize: 13,
  lineHeight: 1.2,
  scrollback: 5000,
  minimumContrastRatio: 4.5,
  theme: { background: "#0f1512", foreground: "#dfe7e2", cursor: "#5fd39a" },
  // Links in a guest's output are disabled.
  linkHandler: { activate() {} },
});
const fit = new FitAddon();
terminal.loadAddon(fit);
terminal.open(document.body);
fit.fit();

const tellSize = () => tell({ size: { columns: terminal.cols, rows: terminal.rows } });
tellSize();
terminal.onResize(tellSize);
terminal.onData((text) => tell({ typed: new TextEncoder().encode(text) }));
terminal.onBinary((text) => tell({ typed: Uint8Array.from(text, (byte) => byte.charCodeAt(0)) }));
terminal.attachCustomKeyEventHandler((event) => {
  if (event.key !== "F6" && !(event.ctrlKey && event.key === "]")) return true;
  event.preventDefault();
  if (event.type === "keydown") tell({ leave: true });
  return false;
});

// A hidden frame has no size.
addEventListener("resize", () => innerWidth > 0 && fit.fit());
addEventListener("message", ({ source, data }) => source === parent && terminal.write(new Uint8Array(data), () => tell({ shown: true })));
terminal.focus();
