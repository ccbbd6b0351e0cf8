import { announce } from "./dom.js";

const CONFIRMATION_MS = 2000;

// A page on plain HTTP has no navigator.clipboard, unless it is on this machine.
function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", fill);
  const wasCopied = document.execCommand("copy");
  removeEventListener("copy", fill);
  return wasCopied;
}

export async function copy(text, button) {
  let wasCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    wasCopied = copyByCommand(text);
  }
  button.textContent = wasCopied ? "Copied" : "Not allowed: select the text to copy it";
  announce(button.textContent);
  if (wasCopied) setTimeout(() => (button.textContent = "Copy"), CONFIRMATION_MS);
}
