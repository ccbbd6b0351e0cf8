// The conversation and its controls. Text reaches the page only through textContent.
import { describeSource, newAnswer, showAnswer, speed, textOf } from "./answer.js";
import { add } from "./markdown.js";
import { call, events } from "./service.js";

const STORED = `draftline ${location.pathname}`;
const byId = (id) => document.getElementById(id);
const [conversation, box] = [byId("conversation"), byId("message")];
let turns = []; // each is { question, answers, verdict }
let cleared = null;
let running = null;

function save() {
  try {
    sessionStorage.setItem(STORED, JSON.stringify({ turns, cleared, draft: box.value }));
  } catch {
    byId("error").textContent = "The browser won't store this conversation, so a reload would lose it.";
  }
}

// A disabled button would drop the keyboard's focus, so these only say that they are off.
function updateControls() {
  const off = { send: running, compare: running, stop: !running, clear: running || !turns.length };
  for (const [id, isOff] of Object.entries(off)) byId(id).ariaDisabled = Boolean(isOff);
  byId("undo").hidden = !cleared;
  conversation.ariaBusy = Boolean(running);
}

function showError(error) {
  byId("error").textContent = error.message;
  if (error.code === "invalid_api_key") byId("key-field").hidden = false;
}

function showTurn(turn) {
  const element = add(conversation, "div");
  add(element, "div", "user", turn.question);
  return add(element, "div", "answers");
}

function showVerdict(row, { verdict }) {
  if (verdict) add(row, "div", verdict.startsWith("The same") ? "verdict" : "verdict differs", verdict);
}

function showAll() {
  conversation.replaceChildren(byId("hint"));
  for (const turn of turns) {
    const row = showTurn(turn);
    for (const answer of turn.answers) showAnswer(row, answer)();
    showVerdict(row, turn);
  }
  conversation.scrollTop = conversation.scrollHeight;
  updateControls();
}

function following(change) {
  const atEnd = conversation.scrollHeight - conversation.scrollTop - conversation.clientHeight < 60;
  change();
  if (atEnd) conversation.scrollTop = conversation.scrollHeight;
}

async function write(turn, row, request, title = "") {
  const answer = newAnswer(title);
  turn.answers.push(answer);
  const update = showAnswer(row, answer);
  update(true);
  conversation.scrollTop = conversation.scrollHeight;
  const body = JSON.stringify({ ...request, stream: true, include_stats: true, reasoning_format: "auto" });
  let [details, frame] = [null, 0];
  try {
    const response = await call("v1/chat/completions", byId("key").value, { method: "POST", body, signal: running.signal });
    for await (const { choices: [{ delta, finish_reason: reason }], draftline } of events(response)) {
      details = draftline;
      answer.stats = details.stats;
      answer.reasoning += delta.reasoning_content ?? "";
      if (delta.content) answer.tokens.push([delta.content, details.source]);
      if (reason) answer.note = reason === "length" ? "Cut at the token limit, or at the end of the context" : "";
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => following(() => update(true)));
    }
  } catch (error) {
    if (error.name === "AbortError") answer.note = "Stopped";
    throw error;
  } finally {
    cancelAnimationFrame(frame);
    following(update);
  }
  return details;
}

async function compare(turn, row, request) {
  const drafter = request.drafter === "none" ? "auto" : request.drafter;
  const on = await write(turn, row, { ...request, drafter }, "Speculation on");
  const off = await write(turn, row, { ...request, drafter: "none", seed: on.seed }, "Speculation off");
  const tokens = on.token_ids.join() === off.token_ids.join() ? `The same ${on.token_ids.length} tokens` : "Different tokens";
  const ratio = speed(on.stats) / speed(off.stats);
  const [side, lead] = ratio >= 1 ? ["on", ratio] : ["off", 1 / ratio];
  turn.verdict = `${tokens}. Speculation ${side} was faster, by ${lead.toFixed(2)}×`;
  following(() => showVerdict(row, turn));
}

const messagesOf = ({ question, answers: [first] }) => [
  { role: "user", content: question },
  { role: "assistant", content: textOf(first), ...(first.reasoning && { reasoning_content: first.reasoning }) },
];
const hasAnswer = ({ answers: [first] }) => Boolean(first.tokens.length || first.reasoning);

async function submit(event) {
  event.preventDefault();
  if (running) return;
  const turn = { question: box.value, answers: [] };
  const request = {
    messages: [...turns.flatMap(messagesOf), { role: "user", content: turn.question }],
    drafter: byId("drafter").value,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
  };
  turns.push(turn);
  const row = showTurn(turn);
  box.value = byId("error").textContent = "";
  byId("status").textContent = "Writing the answer";
  running = new AbortController();
  updateControls();
  try {
    await (event.submitter?.id === "compare" ? compare : write)(turn, row, request);
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
  }
  running = null;
  const [first] = turn.answers;
  byId("status").textContent = hasAnswer(turn) ? [textOf(first), first.note, turn.verdict].join(" ") : "No answer";
  if (!hasAnswer(turn)) row.parentElement.remove();
  takeBackUnanswered();
  updateControls();
  save();
}

function takeBackUnanswered() {
  if (!turns.length || hasAnswer(turns.at(-1))) return;
  box.value = [turns.pop().question, box.value].filter(Boolean).join("\n\n");
}

async function loadModel() {
  try {
    const [model] = (await (await call("v1/models", byId("key").value)).json()).data;
    const chosen = byId("drafter").value;
    byId("error").textContent = "";
    byId("model").textContent = model.id;
    const names = ["auto", ...model.drafters, "none"];
    byId("drafter").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    byId("legend").replaceChildren();
    for (const name of ["target", ...model.drafters]) add(byId("legend"), "span", "", describeSource(name)).dataset.source = name;
  } catch (error) {
    showError(error);
  }
}

async function copy(button) {
  const code = button.nextElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // A page on plain HTTP has no clipboard, unless it is on this machine.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return void (button.textContent = "Press Ctrl+C");
  }
  button.textContent = byId("status").textContent = "Copied";
}

function replaceTurns(next, undone, focus) {
  [turns, cleared] = [next, undone];
  byId("error").textContent = "";
  showAll();
  save();
  focus.focus();
}

byId("composer").addEventListener("submit", submit);
byId("key").addEventListener("change", loadModel);
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => running || !turns.length || replaceTurns([], turns, byId("clear")));
byId("undo").addEventListener("click", () => running || replaceTurns([...cleared, ...turns], null, box));
conversation.addEventListener("click", ({ target }) => target.matches(".copy") && copy(target));
byId("composer").addEventListener("keydown", (event) => {
  if (!event.target.matches("textarea, input") || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (event.target === byId("key")) loadModel();
  else byId("composer").requestSubmit();
});
addEventListener("pagehide", save);

try {
  ({ turns, cleared, draft: box.value } = JSON.parse(sessionStorage.getItem(STORED)) ?? { turns, cleared, draft: "" });
} catch {
  // Storage is turned off, which `save` reports.
}
takeBackUnanswered();
showAll();
loadModel();
