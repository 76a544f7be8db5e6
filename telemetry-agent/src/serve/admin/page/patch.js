// Brings the page up to date in place. Nodes that stay keep their selection, focus and scrolling.

/** Nodes of one kind and `data-key` stand for the same thing, in order. */
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function update(shown, wanted) {
  if (shown.nodeType === Node.TEXT_NODE) {
    if (shown.data !== wanted.data) shown.data = wanted.data;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    // Whether a <details> is open is the reader's choice.
    if (value === shown.getAttribute(name) || name === "open") continue;
    if (value === null) shown.removeAttribute(name);
    // The content security policy allows a style only through the object model.
    else if (name === "style") shown.style.cssText = value;
    else shown.setAttribute(name, value);
  }
  patch(shown, [...wanted.childNodes]);
}

/** Makes the children of `parent` look like `wanted`. */
export function patch(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const nodes = wanted.map((node) => {
    const shown = spare.get(identity(node))?.shift();
    if (shown) update(shown, node);
    return shown ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}
