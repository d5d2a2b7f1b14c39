// The box that sends a prompt to the OpenAI routes, and shows its answer and trace, as text.

const byId = (id) => document.getElementById(id);
const form = byId("try");
const fields = form.elements;
let running = null;

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("the stream broke off");
}

function showFacts(facts) {
  for (const [name, value] of Object.entries(facts)) {
    const text = Array.isArray(value) ? value.join(", ") : String(value);
    byId("trace").append(
      Object.assign(document.createElement("dt"), { textContent: name.replaceAll("_", " ") }),
      Object.assign(document.createElement("dd"), { textContent: text || "none" }),
    );
  }
}

async function ask(signal) {
  const number = (input) => (input.value === "" ? null : Number(input.value));
  const prompt = fields.prompt.value;
  const body = {
    ...(fields.raw.checked ? { prompt } : { messages: [{ role: "user", content: prompt }] }),
    max_tokens: number(fields.max_tokens),
    temperature: number(fields.temperature),
    stream: true,
    stream_options: { include_usage: true },
  };
  const started = performance.now();
  const response = await fetch(fields.raw.checked ? "v1/completions" : "v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    signal,
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  showFacts({ first_token: `${Math.round(performance.now() - started)} ms` }); // the headers came with it
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    for (const choice of chunk.choices) {
      const parts = { reasoning: choice.delta?.reasoning, answer: choice.text ?? choice.delta.content };
      for (const [id, text] of Object.entries(parts)) if (text) byId(id).append(text);
      if (choice.finish_reason) showFacts({ finish_reason: choice.finish_reason });
    }
    if (chunk.kvrelay) showFacts(chunk.kvrelay);
    if (chunk.usage) {
      const { prompt_tokens, completion_tokens, prompt_tokens_details } = chunk.usage;
      showFacts({ prompt_tokens, ...prompt_tokens_details, completion_tokens });
    }
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  for (const id of ["error", "reasoning", "answer", "trace"]) byId(id).replaceChildren();
  running = new AbortController();
  Object.assign(fields.send, { textContent: "Stop", formNoValidate: true });
  try {
    await ask(running.signal);
  } catch (error) {
    if (!running.signal.aborted) byId("error").textContent = error.message;
  }
  running = null;
  Object.assign(fields.send, { textContent: "Send", formNoValidate: false });
});

fields.prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) form.requestSubmit();
});
