// Building and updating elements. A string only ever becomes a text node or an attribute's value, never markup.

export const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const empty = (...text) => html("p", { class: "empty" }, html("span", {}, text));

// Makes the children of `parent` look like `wanted`. Elements that exist are changed in place, so that focus,
// selected text and open lists outlive a refresh. They are matched by `data-key`, or else by their place.
export function show(parent, ...wanted) {
  const nodes = wanted.flat().filter(Boolean);
  const keyOf = (node, place) => `${node.nodeName} ${node.dataset?.key ?? `#${place}`}`;
  const old = new Map([...parent.childNodes].map((node, place) => [keyOf(node, place), node]));
  const keys = new Set(nodes.map(keyOf));
  for (const [key, node] of old) if (!keys.has(key)) node.remove();
  nodes.forEach((node, place) => {
    const kept = old.get(keyOf(node, place));
    if (kept) update(kept, node);
    if (parent.childNodes[place] !== (kept ?? node)) parent.insertBefore(kept ?? node, parent.childNodes[place] ?? null);
  });
}

function update(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  show(node, [...wanted.childNodes]);
}

export function table(headings, rows) {
  const head = html("tr", {}, headings.map((text) => html("th", { scope: "col" }, text)));
  const body = rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell))));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, body));
}
