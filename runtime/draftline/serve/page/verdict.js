// Judges a comparison. Each side ran once, so only a lead that noise can't explain names a winner.
import { speed } from "./answer.js";

const LEAST_TOKENS = 32;
const LEAST_LEAD = 1.1;
const LEAST_GAP_SECONDS = 0.1;

// Each run is { stats, token_ids, longestRound }.
export function judge(on, off) {
  const isSame = on.token_ids.join() === off.token_ids.join();
  const count = Math.min(on.token_ids.length, off.token_ids.length);
  const tokens = isSame ? `The same ${count === 1 ? "token" : `${count} tokens`}` : "Different tokens";
  return { isSame, text: `${tokens}. ${race(on, off, count)}` };
}

function race(on, off, count) {
  if (count < LEAST_TOKENS) return "Too close to tell: ask for a longer answer.";
  const ratio = speed(on.stats) / speed(off.stats);
  const [side, lead] = ratio >= 1 ? ["on", ratio] : ["off", 1 / ratio];
  const gap = count * Math.abs(1 / speed(on.stats) - 1 / speed(off.stats));
  // A gap no longer than the slowest round could be that one round stalling.
  const isClear = lead >= LEAST_LEAD && gap > Math.max(LEAST_GAP_SECONDS, on.longestRound, off.longestRound);
  return isClear ? `Speculation ${side} was faster, by ${lead.toFixed(2)}×.` : "Too close to tell.";
}
