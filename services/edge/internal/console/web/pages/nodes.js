import { call } from "../lib/api.js";
import { ask, field } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { bytes, capital, count } from "../lib/format.js";
import { pagedList } from "../lib/live.js";
import { mayOperate } from "../lib/roles.js";
import { badge, button, empty, heading, meter, table, toast, when } from "../lib/widgets.js";

/** @param {View} view */
export function nodesPage({ caller, signal }) {
  const columns = ["Node", "State", "Sandboxes", "CPUs given out?", "Memory given out?", "Free disk?", "Reported?", ...(mayOperate(caller) ? ["Actions"] : [])];
  /** @type {ReturnType<typeof pagedList<FleetNode>>} */
  const list = pagedList({
    signal, seconds: 3,
    async read(pageToken, signal) {
      const { nodes, nextPageToken } = await call("NodeService/ListNodes", { pageToken, pageSize: 50 }, { signal });
      return [nodes, nextPageToken];
    },
    draw: (nodes) => table(columns, nodes.map((node) => ({ key: node.id, cells: cells(node, list.refresh).slice(0, columns.length) }))),
    none: () => empty("No node has joined", h("code", {}, "coppice node token"), " prints what a host needs to join."),
  });
  return [heading("Nodes", "The hosts that run sandboxes."), list.element];
}

/** @type {(node: FleetNode, refresh: () => Promise<void>) => Child[]} */
function cells(node, refresh) {
  const [cpus, memory] = [node.promised?.cpus ?? 0, Number(node.promised?.memoryBytes ?? 0)];
  const [cpuLimit, memoryLimit] = [node.limit?.cpus ?? 0, Number(node.limit?.memoryBytes ?? 0)];
  return [
    [h("span", { class: "title" }, node.id), h("div", { class: "muted small", title: node.isolationReason }, node.isolation)],
    [node.draining ? badge("draining", "warn") : node.ready ? badge("ready", "good") : badge("not ready", "bad"), h("div", { class: "muted small" }, capital(node.problem))],
    [String(node.sandboxes), h("div", { class: "muted small" }, `${node.warmSandboxes} warm`)],
    meter(cpus, cpuLimit, cpuLimit ? `${cpus} of ${cpuLimit}` : String(cpus)),
    meter(memory, memoryLimit, `${bytes(memory)} of ${bytes(memoryLimit)}`),
    bytes(node.freeDiskBytes),
    when(node.reportTime),
    node.draining ? button("Undrain", () => call("NodeService/UndrainNode", { node: node.id }).then(refresh)) : button("Drain", () => drain(node, refresh)),
  ];
}

/** @type {(node: FleetNode, refresh: () => Promise<void>) => void} */
function drain(node, refresh) {
  const body = [
    h("p", {}, `It takes no new sandboxes, and ${count(node.sandboxes, "session")} must move to other nodes.`),
    field("Suspend those that no other node can take", { name: "suspend", type: "checkbox" }),
  ];
  ask({ title: `Drain ${node.id}?`, body, verb: "Drain", danger: true }, async (value) => {
    await call("NodeService/DrainNode", { node: node.id, suspend: Boolean(value("suspend")) }).finally(refresh);
    toast(`Drained ${node.id}.`);
  });
}
