// Builds and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

// Controls, and the marks that would reorder the text around them.
const UNSEEN = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;

const visible = (text) => String(text).replace(UNSEEN, (mark) => `\\u{${mark.charCodeAt(0).toString(16)}}`);
const isAbsent = (value) => value === null || value === undefined || value === false;

function nodes(children) {
  const present = children.flat(Infinity).filter((child) => !isAbsent(child));
  return present.map((child) => (child instanceof Node ? child : new Text(visible(child))));
}

const builder =
  (namespace) =>
  (tag, attributes, ...children) => {
    const element = document.createElementNS(namespace, tag);
    for (const [name, value] of Object.entries(attributes)) {
      if (name.startsWith("on")) element[name] = value;
      else if (!isAbsent(value)) element.setAttribute(name, value === true ? "" : value);
    }
    element.append(...nodes(children));
    return element;
  };

export const html = builder("http://www.w3.org/1999/xhtml");
export const svg = builder("http://www.w3.org/2000/svg");

/**
 * Makes `parent` hold `children`, changing only what differs, so that focus and selected text outlast a refresh.
 * Elements are matched by their first class and `data-key`, and otherwise in order.
 */
export function show(parent, ...children) {
  const focused = document.activeElement;
  const identity = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.dataset?.key}`;
  const old = Map.groupBy([...parent.childNodes].reverse(), identity);
  const wanted = nodes(children).map((node) => {
    const kept = old.get(identity(node))?.pop();
    return kept && kept !== node ? update(kept, node) : node;
  });
  const unwanted = [...old.values()].flat();
  const holder = unwanted.find((node) => node.contains(focused));
  // A row that has fallen off the end of a log stays while the reader is in it.
  if (holder && parent.matches(".log") && wanted.length > 1) wanted.push(holder);
  for (const node of unwanted) if (node !== wanted.at(-1)) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  if (holder && !holder.isConnected) {
    // Not the next button, which a second press of a key would then set off.
    parent.tabIndex = -1;
    parent.focus({ preventScroll: true });
  } else if (focused !== document.activeElement && parent.contains(focused)) {
    // An element that is moved loses the focus.
    focused.focus({ preventScroll: true });
  }
}

function update(kept, node) {
  if (kept instanceof Text) {
    if (kept.data !== node.data) kept.data = node.data;
    return kept;
  }
  for (const name of kept.getAttributeNames()) {
    // Whether a <details> is open is the reader's choice, and the focus may rest on a `tabindex` from `show`.
    if (!node.hasAttribute(name) && name !== "open" && name !== "tabindex") kept.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (kept.getAttribute(name) !== value) kept.setAttribute(name, value);
  }
  kept.onclick = node.onclick;
  show(kept, [...node.childNodes]);
  return kept;
}
