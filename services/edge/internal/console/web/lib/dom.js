// Builds and updates elements. Nothing here parses HTML.

/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

const handlers = /** @type {const} */ (["onclick", "onchange", "oninput", "onsubmit", "onkeydown", "onclose"]);

/**
 * Escapes the characters that a guest could use to hide or reorder text.
 * @param {string} text
 */
function visible(text) {
  return text.replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (hidden) => `\\u{${hidden.codePointAt(0)?.toString(16)}}`);
}

/** @type {(child: Child) => Node[]} */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  if (!child) return [];
  return [typeof child === "string" ? document.createTextNode(visible(child)) : child];
}

/**
 * @template {HTMLElement | SVGElement} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (name === "style") element.style.cssText = String(value); // The page's policy refuses the attribute.
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : visible(String(value)));
  }
  for (const node of nodesOf(children)) element.append(node);
  return element;
}

/** @type {<Tag extends keyof HTMLElementTagNameMap>(tag: Tag, attributes?: Attributes, ...children: Child[]) => HTMLElementTagNameMap[Tag]} */
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {(tag: keyof SVGElementTagNameMap, attributes: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(parent: Element, ...children: Child[]) => void} */
export const show = (parent, ...children) => parent.replaceChildren(...nodesOf(children));

/**
 * Like show, for content that is redrawn often. It keeps the elements that are still there,
 * and with them focus and selection. Elements are matched by data-key, or else by position.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function update(parent, ...children) {
  const [old, wanted] = [byKey([...parent.childNodes]), byKey(nodesOf(children))];
  for (const [key, node] of old) if (!wanted.has(key)) parent.removeChild(node);
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const kept = old.get(key);
    if (kept) copy(fresh, kept);
    if (next && next === kept) next = next.nextSibling;
    else parent.insertBefore(kept ?? fresh, next);
  }
}

/** @param {Node[]} nodes */
function byKey(nodes) {
  return new Map(nodes.map((node, place) => [`${node.nodeName} ${(node instanceof Element && node.getAttribute("data-key")) || place}`, node]));
}

/** @type {(from: Node, to: Node) => void} */
function copy(from, to) {
  if (!(from instanceof HTMLElement || from instanceof SVGElement) || !(to instanceof HTMLElement || to instanceof SVGElement)) {
    if (to.nodeValue !== from.nodeValue) to.nodeValue = from.nodeValue;
    return;
  }
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    if (name === "style") to.style.cssText = value;
    else if (to.getAttribute(name) !== value) to.setAttribute(name, value);
  }
  for (const name of handlers) Object.assign(to, { [name]: from[name] });
  update(to, [...from.childNodes]);
}
