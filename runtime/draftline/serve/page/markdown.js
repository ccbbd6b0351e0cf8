// Renders the Markdown that models write. It only makes elements and text nodes, so HTML stays text.
// `write(parent, start, end)` adds that part of the text, which lets each token keep its colour.

const INLINE = /`([^`\n]+)`|\*\*([^*\n]+)\*\*|(?<![\w*])\*([^*\s][^*\n]*)\*|\[([^[\]\n]+)\]\((https?:\/\/[^\s)]+)\)/g;
const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^#{1,6} +/;
const ITEM = /^\s*(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^\s*\|[ :|-]+\|\s*$/;

export function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

export function renderMarkdown(root, text, write) {
  function inline(parent, start, end) {
    let at = start;
    for (const match of text.slice(start, end).matchAll(INLINE)) {
      const [whole, code, bold, italic, label, address] = match;
      const first = start + match.index + (bold ? 2 : 1);
      write(parent, at, start + match.index);
      const element = add(parent, code ? "code" : bold ? "strong" : italic ? "em" : "a");
      if (address) Object.assign(element, { href: address, title: address, target: "_blank", rel: "noreferrer" });
      write(element, first, first + (code ?? bold ?? italic ?? label).length);
      at = start + match.index + whole.length;
    }
    write(parent, at, end);
  }

  function codeBlock(lines, indent) {
    const figure = add(root, "figure");
    add(figure, "button", "copy", "Copy").type = "button";
    const code = add(add(figure, "pre"), "code");
    lines.forEach(({ line, start, end }, index) => {
      if (index) code.append("\n");
      write(code, start + Math.min(indent, line.length - line.trimStart().length), end);
    });
  }

  function tableRow(table, { line, start }, tag) {
    const row = add(table, "tr");
    for (const cell of line.matchAll(/\|([^|]*)(?=\|)/g)) {
      inline(add(row, tag), start + cell.index + 1, start + cell.index + cell[0].length);
    }
  }

  let offset = 0;
  const lines = text.split("\n").map((line) => ({ line, start: offset, end: (offset += line.length + 1) - 1 }));
  let open = null;
  const continued = (tag) => (open = open?.localName === tag ? open : add(root, tag));
  for (let index = 0; index < lines.length; index++) {
    const { line, start, end } = lines[index];
    let match;
    if ((match = FENCE.exec(line))) {
      const first = ++index;
      while (index < lines.length && !lines[index].line.trim().startsWith(match[2])) index++;
      codeBlock(lines.slice(first, index), match[1].length);
      open = null;
    } else if (!line.trim()) {
      open = null;
    } else if ((match = HEADING.exec(line))) {
      inline(add(root, "h3"), start + match[0].length, end);
      open = null;
    } else if ((match = ITEM.exec(line))) {
      const item = add(continued(match[1] ? "ol" : "ul"), "li");
      if (match[1]) item.value = match[1];
      inline(item, start + match[0].length, end);
    } else if (line.startsWith("|") && TABLE_RULE.test(lines[index + 1]?.line)) {
      tableRow((open = add(root, "table")), lines[index++], "th");
    } else if (line.startsWith("|") && open?.localName === "table") {
      tableRow(open, lines[index], "td");
    } else {
      if (continued("p").hasChildNodes()) open.append("\n");
      inline(open, start, end);
    }
  }
}
