// Polls the router, and shows its health, pods and latencies.

import { byId, setAttribute, show } from "./dom.js";
import { drawPlot } from "./plot.js";
import { drawPods, health } from "./pods.js";
import { call, explain, nextKey } from "./router.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 5000; // the router waits 2 s for a pod
let latest = null;

function showHealth(state, tone, why) {
  show(byId("state"), state);
  setAttribute(byId("state"), "class", `badge ${tone}`);
  show(byId("why"), why);
}

function drawPlots() {
  if (latest) for (const name of ["first_token", "token_gap"]) drawPlot(name, latest[name], latest.span);
}

// Returns the problem, if there is one.
async function refresh() {
  try {
    const response = await call("page/state", "application/json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    latest = await response.json();
  } catch (error) {
    showHealth(error.needsKey ? "locked" : "no answer", "bad", explain(error));
    return error;
  }
  show(byId("model"), latest.model);
  showHealth(...health(latest));
  drawPods(latest.pods);
  drawPlots();
  return null;
}

addEventListener("resize", drawPlots);
for (;;) {
  const problem = await refresh();
  setAttribute(document.body, "class", problem && "stale");
  await (problem?.needsKey ? nextKey() : new Promise((resolve) => setTimeout(resolve, PERIOD_MS)));
}
