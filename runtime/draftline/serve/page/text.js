// Draws an answer's text from the service's layout, whose leaves are ranges of code points.
import { add } from "./dom.js";

const SOURCES = {
  target: "written by the model itself",
  model: "guessed by a small draft model",
  lookup: "guessed from earlier text",
};
export const describeSource = (source) => SOURCES[source] ?? `guessed by the ${source} head`;

export const asWritten = (className) => [{ tag: "div", className, children: [[0, Infinity]] }];

// A layout asks for the text in order, so one cursor finds each token.
function tokenWriter(tokens) {
  let [index, tokenStart] = [0, 0];
  return (parent, [start, end]) => {
    while (start < end && index < tokens.length) {
      const [text, source] = tokens[index];
      const characters = [...text];
      const tokenEnd = tokenStart + characters.length;
      if (start >= tokenEnd) {
        [index, tokenStart] = [index + 1, tokenEnd];
        continue;
      }
      const span = add(parent, "span", "", characters.slice(start - tokenStart, end - tokenStart).join(""));
      span.dataset.source = source;
      span.title = describeSource(source);
      start = tokenEnd;
    }
  };
}

export function drawText(blocks, tokens) {
  const write = tokenWriter(tokens);

  function addCodeBlock(parent, caption) {
    const figure = add(parent, "figure");
    const bar = add(figure, "figcaption");
    const language = add(bar, "div");
    if (caption) write(language, caption);
    Object.assign(add(bar, "button", "copy", "Copy"), { type: "button", title: "Copy this block" });
    return add(add(figure, "pre"), "code");
  }

  function addElement(parent, { tag, className, caption, href, align }) {
    if (tag === "pre") return addCodeBlock(parent, caption);
    const element = add(tag === "table" ? add(parent, "div", "table") : parent, tag, className);
    if (href) Object.assign(element, { href, title: href, target: "_blank", rel: "noreferrer" });
    if (align) element.dataset.align = align;
    return element;
  }

  function draw(parent, nodes) {
    for (const node of nodes) {
      if (Array.isArray(node)) write(parent, node);
      else draw(addElement(parent, node), node.children);
    }
    return parent;
  }

  return draw(document.createDocumentFragment(), blocks);
}
