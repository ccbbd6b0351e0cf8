// Shows one answer. An answer is plain data, so that it can be stored and shown again.
import { add, renderMarkdown } from "./markdown.js";

const SOURCES = {
  target: "written by the model itself",
  model: "guessed by a small draft model",
  lookup: "guessed from earlier text",
};
export const describeSource = (source) => SOURCES[source] ?? `guessed by the ${source} head`;

export const newAnswer = (title) => ({ title, tokens: [], reasoning: "", stats: null, note: "Interrupted" });
export const textOf = (answer) => answer.tokens.map(([text]) => text).join("");
export const speed = (stats) => stats.new_tokens / stats.decode_seconds;

function describe(stats) {
  if (!stats) return "Waiting for the first token…";
  return [
    `${stats.new_tokens} tokens`,
    `${speed(stats).toFixed(1)} tokens/s`,
    `${Math.round((100 * stats.accepted) / stats.new_tokens)}% of the answer was guessed`,
    `${(stats.new_tokens / stats.rounds).toFixed(1)} tokens for each pass of the model`,
  ].join(" · ");
}

// The renderer asks for the text in order, so one cursor finds each token.
function tokenWriter(tokens) {
  let index = 0;
  let tokenStart = 0;
  return (parent, start, end) => {
    while (start < end) {
      const [text, source] = tokens[index];
      if (start >= tokenStart + text.length) {
        tokenStart += text.length;
        index++;
        continue;
      }
      const span = add(parent, "span", "", text.slice(start - tokenStart, end - tokenStart));
      span.dataset.source = source;
      span.title = describeSource(source);
      start += span.textContent.length;
    }
  };
}

// Returns the function that brings the card up to date.
export function showAnswer(row, answer) {
  const card = add(row, "section", "answer");
  card.ariaLabel = answer.title || "Answer";
  if (answer.title) add(card, "h2", "", answer.title);
  const thoughts = add(card, "details");
  add(thoughts, "summary", "", "Reasoning");
  const [reasoning, text] = [add(thoughts, "div", "reasoning"), add(card, "div", "text")];
  const [note, figures] = [add(card, "div", "note"), add(card, "div", "figures")];
  return (isRunning = false) => {
    thoughts.hidden = !answer.reasoning;
    reasoning.textContent = answer.reasoning;
    text.replaceChildren();
    renderMarkdown(text, textOf(answer), tokenWriter(answer.tokens));
    note.textContent = isRunning ? "" : answer.note;
    figures.textContent = isRunning || answer.stats ? describe(answer.stats) : "";
  };
}
