// The table of pods, and what their states add up to.

import { byId, html, show } from "./dom.js";
import { bytes, count, number, percent } from "./words.js";

const ROLES = ["prefill", "decode"];
const PAGE_STATES = ["held", "cached", "free"];
const MAX_CAUSES = 3;

function bar(parts) {
  const part = ([kind, size]) => html("span", { class: kind, style: `flex: ${size} 0 ${size ? 2 : 0}px` });
  return html("span", { class: "bar" }, ...Object.entries(parts).map(part));
}

const pages = ({ pages: { held, cached, free } }) => [bar({ held, cached, free }), [held, cached, free].map(number).join(" / ")];

function drafts({ lane: { drafted_tokens: drafted, accepted_tokens: accepted } }) {
  return drafted ? `${percent(accepted, drafted)} of ${number(drafted)}` : "–";
}

// Two lines whatever the figures are, so that a row keeps its height.
function tier({ name, used_bytes: used, budget_bytes: budget, hit_tokens: hits, errors }, answers) {
  const size = budget ? `: ${bytes(used)} of ${bytes(budget)}` : "";
  const failures = errors ? [", ", html("span", { class: "bad" }, count(errors, "error"))] : [];
  return html(
    "div",
    { class: "tier" },
    answers && budget ? bar({ cached: used, free: Math.max(0, budget - used) }) : "",
    html("span", {}, name + (answers ? size : "")),
    html("span", {}, ...(answers ? [`${count(hits, "token")} served`, ...failures] : ["–"])),
  );
}

const chunkSize = ({ chunk_size: size }) => (size === null ? "–" : size ? number(size) : "whole");
const legend = () => PAGE_STATES.map((state) => html("span", { class: `key ${state}` }, state));

// Each has its heading, its meaning, its class, and what it shows of a pod that answers.
const FIGURES = [
  ["Running", "Sequences that hold pages", "number", (pod) => number(pod.running)],
  ["Waiting", "Sequences that wait for pages", "number", (pod) => number(pod.waiting)],
  ["Backlog", "Prompt tokens yet to compute", "number", (pod) => number(pod.backlog_tokens)],
  ["Chunk size", "The most tokens of a new prompt that one step would compute", "number", chunkSize],
  ["Drafts right", "Guessed tokens that the model accepted, since the pod started", "number drafts", drafts],
  ["Pages", "Pages of the KV cache: held by a request, cached for later ones, or free", "pages", pages],
];

const tone = (pod) => (pod.ready ? "good" : ["starting", "draining"].includes(pod.state) ? "warn" : "bad");

function row(pod) {
  const answers = pod.ready || pod.state === "draining";
  const cell = ([name, , kind, figure]) => {
    const label = html("span", { class: "label" }, name, ...(kind === "pages" ? legend() : []));
    const own = kind === "pages" ? pod.tiers.map((each) => tier(each, answers)) : [];
    return html("td", { class: kind }, label, html("div", {}, ...[answers ? figure(pod) : "–"].flat()), ...own);
  };
  return html(
    "tr",
    {},
    html("td", { class: "role" }, pod.role),
    html("td", { class: "address" }, pod.address),
    html("td", { class: `state ${tone(pod)}`, title: pod.error ?? "" }, pod.state),
    ...FIGURES.map(cell),
  );
}

let shown = [];

// A pod keeps its row, with its tiers' lines while it is down. One that comes back at another address takes the row that it left.
function inFixedOrder(pods) {
  const isSame = (one) => (other) => one.role === other.role && one.address === other.address;
  const byAddress = (one, other) => one.address.localeCompare(other.address, "en", { numeric: true });
  const fresh = pods.filter((pod) => !shown.some(isSame(pod))).sort(byAddress);
  const takeFresh = (role) => {
    const index = fresh.findIndex((pod) => pod.role === role);
    return index < 0 ? [] : fresh.splice(index, 1);
  };
  const withTiers = (old) => (pod) => (pod.ready || pod.tiers.length ? pod : { ...pod, tiers: old.tiers });
  const kept = shown.flatMap((old) => [pods.find(isSame(old)) ?? takeFresh(old.role)].flat().map(withTiers(old)));
  return [...kept, ...fresh].sort((one, other) => ROLES.indexOf(one.role) - ROLES.indexOf(other.role));
}

export function drawPods(pods) {
  shown = inFixedOrder(pods);
  show(byId("pods"), ...shown.map(row));
}

// The badge's words, its class, and the reason.
export function health({ pods, draining }) {
  if (draining) return ["draining", "warn", "The router takes no new requests, and stops once its last has ended."];
  const out = pods.filter((pod) => !pod.ready);
  const causes = out.slice(0, MAX_CAUSES).map((pod) => `The ${pod.role} pod ${pod.address} ${pod.cause}.`);
  if (out.length > MAX_CAUSES) causes.push("The table has the others.");
  const isBad = out.some((pod) => tone(pod) === "bad");
  const tally = `${out.length} of ${count(pods.length, "pod")} ${isBad ? "down" : "not ready"}`;
  if (!pods.some((pod) => pod.role === "decode")) return ["not ready", "bad", "No decode pod has been found yet."];
  if (!pods.some((pod) => pod.role === "decode" && pod.ready)) {
    return ["not ready", "bad", `${tally}, so requests wait. ${causes.join(" ")}`];
  }
  return out.length ? [tally, "warn", `Requests are still served. ${causes.join(" ")}`] : ["ready", "good", ""];
}

show(
  byId("columns"),
  ...["Role", "Address", "State"].map((name) => html("th", {}, name)),
  ...FIGURES.map(([name, title, kind]) => html("th", { class: kind, title }, name, ...(kind === "pages" ? legend() : []))),
);
