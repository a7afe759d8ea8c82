// Elements are built, never parsed from markup, so that a name from another machine is always text.

export const byId = (id) => document.getElementById(id);

/** `h("td.number", {title}, ...children)`. The attributes are optional, and what is null or false is left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) if (present(value)) set(element, name, value);
  element.append(...children.flat(Infinity).filter(present));
  return element;
}

const present = (value) => value != null && value !== false;

function set(element, name, value) {
  if (name === "style")
    element.style.cssText = value; // the content security policy forbids the attribute
  else element.setAttribute(name, value);
}

/** Give `parent` these children, touching only what differs, so that focus, selections and scrolling survive. */
export function show(parent, ...children) {
  const wanted = [...h("", null, children).childNodes];
  for (const [index, fresh] of wanted.entries()) {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) continue;
    else if (old.nodeName !== fresh.nodeName || old.nodeType === Node.TEXT_NODE) old.replaceWith(fresh);
    else {
      for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) set(old, name, value);
      show(old, ...fresh.childNodes);
    }
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const percent = (share) => `${(100 * Math.max(0, Math.min(1, share || 0))).toFixed(2)}%`;

export const meter = (share, level = "accent") => h(`.meter.${level}`, h("", { style: `width:${percent(share)}` }));

/** A command that breaks between words, and never at a hyphen. */
export const command = (line) =>
  h(
    "code",
    line.split(/( )/).map((word) => (word === " " ? word : h("span", word))),
  );

export const table = (heads, rows) => h(".scroll", h("table", h("thead", h("tr", heads)), h("tbody", rows)));
