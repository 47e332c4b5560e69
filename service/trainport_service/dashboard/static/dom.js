// Builds and updates elements. Strings only ever become text nodes and attribute values.

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "onchange", "oninput", "onsubmit"];
// The user, or work under way, sets these.
const LIVE_ATTRIBUTES = ["open", "data-note"];

const isBlank = (value) => value === null || value === undefined || value === false;

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => !isBlank(child) && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

function build(create, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (isBlank(value)) continue;
    if (name === "class") classes.push(value);
    else if (name === "style") element.style.cssText = value; // The policy forbids the attribute.
    else if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const node of nodes(children)) element.append(node);
  return element;
}

/** `h("a.button", {href}, "text")`. Null and false are left out, and arrays are flattened. */
export const h = (selector, ...children) =>
  build((tag) => document.createElement(tag), selector, children);

export const svg = (selector, ...children) =>
  build((tag) => document.createElementNS(SVG, tag), selector, children);

export function fill(parent, ...children) {
  parent.replaceChildren(...nodes(children));
}

/**
 * Like `fill`, but it changes only what differs, so that focus, selected text and scroll positions
 * outlive an update. Children are matched by their `data-key`, else in order.
 */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const keyed = new Map();
  const plain = [];
  for (const node of parent.childNodes) {
    if (node.dataset?.key) keyed.set(node.dataset.key, node);
    else plain.push(node);
  }
  const result = wanted.map((node) => {
    const old = node.dataset?.key ? keyed.get(node.dataset.key) : plain.shift();
    return old?.nodeName === node.nodeName ? update(old, node) : node;
  });
  const kept = new Set(result);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of result) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name) && !LIVE_ATTRIBUTES.includes(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = node[name];
  if (old.type === "checkbox") old.checked = node.checked;
  patch(old, [...node.childNodes]);
  return old;
}
