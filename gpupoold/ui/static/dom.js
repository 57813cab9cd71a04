// Builds elements, and changes the page in place, so that focus, scroll and selection stay.

// Strings become text nodes, never markup. Empty children and attributes are left out.
export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) set(element, name, value);
  }
  element.append(...present(children));
  return element;
}

// Makes these the children of the element with that id.
export function show(id, ...children) {
  const focused = document.activeElement;
  patchChildren(document.getElementById(id), h("div", {}, children));
  // An element loses the focus when it is moved among its siblings.
  if (focused !== document.activeElement && focused.isConnected) {
    focused.focus({ preventScroll: true });
  }
}

function present(children) {
  return children.flat(Infinity).filter((each) => each || each === 0);
}

function set(element, name, value) {
  // The content security policy refuses `style` as an attribute.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function patchChildren(parent, wanted) {
  const [old, fresh] = [byIdentity(parent), byIdentity(wanted)];
  for (const [identity, child] of old) {
    if (!fresh.has(identity)) child.remove();
  }
  let next = parent.firstChild;
  for (const [identity, child] of fresh) {
    const kept = old.get(identity);
    if (kept) patch(kept, child);
    if (kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? child, next);
  }
}

// A child is known by its tag and its data-key, and by its place among those that have the same.
function byIdentity(parent) {
  const [children, counts] = [new Map(), new Map()];
  for (const child of parent.childNodes) {
    const kind = `${child.nodeName} ${child.dataset?.key ?? ""}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    children.set(`${counts.get(kind)} ${kind}`, child);
  }
  return children;
}

function patch(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) set(node, name, value);
  }
  patchChildren(node, wanted);
}
