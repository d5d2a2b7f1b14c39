// A request in words and bars. `request` is the router's last event, with all its phases so far in `ended`.

import { byId, html, show } from "./dom.js";
import { count, duration, number, percent } from "./words.js";

const LABELS = {
  prepare: "Tokenize",
  route: "Choose pods",
  attempt: "Decode pod failed",
  prefill: "Compute prompt",
  transfer: "Transfer pages",
  decode: "Generate",
  failover: "Fail over",
};
const TIERS = { host: "host memory", disk: "disk", peer: "another pod" };
const QUIET_S = 2;

const sum = (values) => values.reduce((total, value) => total + value, 0);
const isPlacing = (phase) => ["route", "failover"].includes(phase.name);

// What the answer waits for, if anything. `quiet_s` is the time since its last token.
export function waitingFor({ open, ended, completion_tokens: tokens }, quiet_s) {
  const [phase] = open;
  if (!phase) return "";
  if (phase.name === "route") return "Waiting for a decode pod to be ready…";
  if (phase.name === "failover") return "The decode pod has gone. Waiting for another to go on from here…";
  if (phase.name === "decode") {
    if (!tokens) return "Waiting for the first token…";
    return quiet_s < QUIET_S ? "" : `Waiting for the decode pod, which has sent nothing for ${Math.floor(quiet_s)} s…`;
  }
  const at = ended.findLastIndex(isPlacing);
  const done = sum(ended.slice(at).map((each) => (each.name === "prefill" ? each.tokens : 0)));
  const pod = ended[at].pod === phase.pod ? "decode" : "prefill";
  const job = tokens ? "catch up after a failover" : "compute the prompt";
  const total = Math.max(done, ended[at].tokens);
  return `Waiting for the ${pod} pod to ${job}: ${number(done)} of ${count(total, "token")}…`;
}

// A row for each phase, but one for all the chunks that a pod computes in a row.
function rowsOf(phases) {
  const rows = [];
  let chunks = null;
  for (const phase of phases) {
    if (phase.name === "prefill" && chunks?.[0].pod === phase.pod) chunks.push(phase);
    else if (phase.name === "prefill") rows.push((chunks = [phase]));
    else if (phase.name !== "attempt") rows.push([phase]);
    else chunks = null;
    if (phase.name === "attempt" && phase.failed) rows.push([{ ...phase, start_s: phase.end_s }]);
  }
  return rows.sort(([one], [other]) => one.start_s - other.start_s);
}

function timelineRow(phases, total_s, decodePods) {
  const [{ name, pod, failed, note }] = phases;
  const share = (seconds) => `${((100 * seconds) / total_s).toFixed(2)}%`;
  const bars = phases.map(({ start_s, end_s }) =>
    html("span", { class: failed ? "failed" : name, style: `left: ${share(start_s)}; width: ${share(end_s - start_s)}` }),
  );
  const queue = `${decodePods.includes(pod) ? "Decode" : "Prefill"} queue`;
  const label = name === "transfer" && failed ? "Transfer failed" : (LABELS[name] ?? queue);
  const time = name === "attempt" ? "" : duration(sum(phases.map((each) => each.end_s - each.start_s)));
  return html(
    "li",
    { title: note },
    html("span", { class: failed ? "name bad" : "name" }, label),
    html("span", { class: "pod" }, isPlacing(phases[0]) ? "router" : pod || "router"),
    html("span", { class: "track" }, ...bars),
    html("span", { class: "number" }, time),
  );
}

function chunkFacts(chunks) {
  if (!chunks.length) return "";
  const [least, most] = [Math.min(...chunks), Math.max(...chunks)];
  const size = `${least === most ? "" : `${number(least)} to `}${count(most, "token")}`;
  return `${count(chunks.length, "chunk")} of ${size}`;
}

function facts(request, phases) {
  const { first_token_s, completion_tokens, cached_tokens, drafted_tokens, accepted_tokens } = request;
  const placings = request.ended.filter(isPlacing);
  const rate = (completion_tokens - 1) / (phases.findLast((each) => each.name === "decode")?.end_s - first_token_s);
  const tier = request.cache_tier ? ` (from ${TIERS[request.cache_tier]})` : "";
  return {
    Request: request.request_id,
    "Trace id": request.trace_id,
    Placement: placings[0]?.note,
    Prompt: count(request.prompt_tokens, "token") + (cached_tokens ? `, of which ${number(cached_tokens)} cached${tier}` : ""),
    "Computed in": chunkFacts(request.chunks),
    Transferred: request.transferred_tokens && `the pages of ${count(request.transferred_tokens, "token")}`,
    "First token": first_token_s && `after ${duration(first_token_s)}`,
    Answer: count(completion_tokens, "token") + (rate > 0 && rate < Infinity ? `, ${number(+rate.toPrecision(3))} a second` : ""),
    Drafts:
      drafted_tokens &&
      `${number(accepted_tokens)} of ${count(drafted_tokens, "guessed token")} right (${percent(accepted_tokens, drafted_tokens)})`,
    Moved: request.migrations && `${count(request.migrations, "time")}, to another decode pod`,
    "Last move": placings.length > 1 && placings.at(-1).note,
  };
}

export function drawRequest(request) {
  const phases = [...request.ended, ...request.open];
  const total_s = phases.reduce((latest, phase) => Math.max(latest, phase.end_s), 0);
  const axis = html("li", { class: "axis" }, html("span", {}, html("span", {}, "0"), html("span", {}, duration(total_s))));
  const decodePods = phases.filter((phase) => phase.name === "attempt").map((phase) => phase.pod);
  show(byId("timeline"), ...rowsOf(phases).map((row) => timelineRow(row, total_s, decodePods)), axis);
  const given = Object.entries(facts(request, phases)).filter(([, text]) => text);
  show(byId("trace"), ...given.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]));
  if (byId("request").hidden) byId("request").hidden = false;
}
