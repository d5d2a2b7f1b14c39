// Builds and updates elements. What the server sends is only ever set as text.

export const byId = (id) => document.getElementById(id);

function fill(element, { style, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (style) element.style.cssText = style; // the page's security policy forbids it as an attribute
  element.append(...children);
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Gives an element these children, and touches only what differs. So a selection stays, and a screen reader
// hears only news.
export function show(parent, ...children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    const wanted = child instanceof Node ? child : new Text(child);
    if (!old[index]) parent.append(wanted);
    else if (old[index].nodeName !== wanted.nodeName) old[index].replaceWith(wanted);
    else if (!old[index].isEqualNode(wanted)) update(old[index], wanted);
  });
  for (const extra of old.slice(children.length)) extra.remove();
}

function update(node, wanted) {
  if (node instanceof Text) return void (node.data = wanted.data);
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    setAttribute(node, name, wanted.getAttribute(name));
  }
  show(node, ...wanted.childNodes);
}

export function setAttribute(element, name, value) {
  if (element.getAttribute(name) === value) return;
  if (value === null) element.removeAttribute(name);
  else if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}
