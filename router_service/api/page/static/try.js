// The box that sends a prompt, and shows its answer as it comes.

import { byId, setAttribute, show } from "./dom.js";
import { Problem, call, explain } from "./router.js";
import { drawRequest, waitingFor } from "./trace.js";

const ENDINGS = {
  stop: "Finished.",
  length: "Cut off by Max tokens, or by the end of the context.",
  tool_calls: "Finished with a tool call.",
};

const form = byId("try");
const fields = form.elements;
let running = null;

// Ends without an error if the connection breaks.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read().catch(() => ({ done: true }))).done; ) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop();
    for (const event of events) yield JSON.parse(event.slice("data: ".length));
  }
}

// The panel follows the text, unless the reader has scrolled up.
function addText({ reasoning, text }) {
  const panel = byId("reply");
  const follows = panel.scrollHeight - panel.scrollTop - panel.clientHeight < 24;
  if (reasoning && byId("thinking").hidden) byId("thinking").hidden = false;
  if (reasoning) byId("reasoning").append(reasoning);
  if (text) byId("answer").append(text);
  if (follows && (reasoning || text)) panel.scrollTop = panel.scrollHeight;
}

function send(signal) {
  const number = (input) => (input.value === "" ? null : Number(input.value));
  const prompt = fields.prompt.value;
  const body = {
    ...(fields.raw.checked ? { prompt } : { messages: [{ role: "user", content: prompt }] }),
    max_tokens: number(fields.max_tokens),
    temperature: number(fields.temperature),
  };
  return call(fields.raw.checked ? "page/completions" : "page/chat/completions", "text/event-stream", { signal, body });
}

// Returns how the answer ended.
async function ask(signal) {
  show(byId("error"));
  show(byId("progress"), "Waiting for the router…");
  const response = await send(signal);
  // Only now, so that a refusal leaves the last answer in place.
  for (const id of ["reasoning", "answer"]) show(byId(id));
  byId("thinking").hidden = true;

  const ended = [];
  let last = { tokens: 0, at_s: 0 };
  for await (const event of eventsOf(response)) {
    ended.push(...event.ended);
    const request = { ...event, ended };
    if (event.completion_tokens > last.tokens) last = { tokens: event.completion_tokens, at_s: event.now_s };
    addText(event);
    drawRequest(request);
    if (event.error) throw new Problem(event.error);
    if (event.finish_reason) return ENDINGS[event.finish_reason];
    show(byId("progress"), waitingFor(request, event.now_s - last.at_s) || "Answering…");
  }
  throw new Problem("The connection to the router broke before the answer had ended.");
}

// `disabled` would take the keyboard's focus away.
function setRunning(controller) {
  running = controller;
  setAttribute(fields.send, "aria-disabled", String(Boolean(running)));
  setAttribute(fields.stop, "aria-disabled", String(!running));
  form.noValidate = Boolean(running);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  try {
    show(byId("progress"), await ask(running.signal));
  } catch (error) {
    const isStopped = running.signal.aborted;
    show(byId("progress"), isStopped ? "Stopped." : "");
    show(byId("error"), isStopped ? "" : explain(error));
    running.abort();
  }
  setRunning(null);
});

// A short answer may be over before the second click of a double click.
fields.send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
fields.stop.addEventListener("click", () => running?.abort());

addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") running?.abort();
  const sends = event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat;
  if (sends && event.target === fields.prompt) form.requestSubmit();
});
