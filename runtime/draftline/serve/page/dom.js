// Builds the page. Text reaches it only as text nodes, so HTML stays text.

export const byId = (id) => document.getElementById(id);

export function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  element.textContent = text;
  return element;
}

export function addButton(parent, className, label, onClick) {
  const button = add(parent, "button", className, label);
  button.type = "button";
  button.addEventListener("click", () => onClick(button));
  return button;
}

export function announce(text) {
  byId("status").textContent = text;
}

const attributesOf = (node) => [...(node.attributes ?? [])].map(({ name, value }) => `${name}=${value}`).join();

// Gives `shown` the children of `wanted`, and keeps the nodes that it can. A click, the focus and
// a selection then survive while an answer grows.
export function patch(shown, wanted) {
  const [present, fresh] = [[...shown.childNodes], [...wanted.childNodes]];
  fresh.forEach((node, index) => {
    const old = present[index];
    if (!old) shown.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeName !== node.nodeName || attributesOf(old) !== attributesOf(node)) old.replaceWith(node);
    else if (old.nodeType === Node.TEXT_NODE) old.data = node.data;
    else if (old.localName !== "button") patch(old, node); // a button may be saying "Copied"
  });
  for (const old of present.slice(fresh.length)) old.remove();
}
