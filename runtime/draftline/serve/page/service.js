// Talks to the service, and puts each failure in words for somebody who has only this page.

const UNREACHABLE = "Check that “draftline serve” is still running, and then send your message again.";
const ADVICE = {
  invalid_api_key: "Enter this service's API key. The one given, if any, is wrong.",
  context_length_exceeded:
    "This is more than the model's context length can hold. Shorten your message, or clear the conversation.",
  queue_full: "The service is busy with other people's questions. Send your message again in a moment.",
  shutting_down: `The service is stopping. ${UNREACHABLE}`,
};

export class ServiceError extends Error {
  constructor({ code, message }) {
    super(ADVICE[code] ?? message);
    this.code = code;
  }
}

function unreachable(what) {
  return (error) => {
    throw error.name === "AbortError" ? error : new Error(`${what} ${UNREACHABLE}`);
  };
}

export async function call(path, key, settings = {}) {
  if (!/^[ -~]*$/.test(key)) throw new ServiceError({ code: "invalid_api_key" });
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...settings, headers }).catch(unreachable("The service can't be reached."));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ServiceError(body?.error ?? { message: `The service answered ${response.status}. ${UNREACHABLE}` });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = unreachable("The connection closed before the answer ended.");
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost({});
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServiceError(event.error);
      yield event;
    }
  }
}
