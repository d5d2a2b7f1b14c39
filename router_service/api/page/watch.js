// Polls the router, and draws its pods and latencies. What the server sends is only ever set as text.

const PERIOD_MS = 1000;
const TIMEOUT_MS = 5000;
const PLOT = { left: 52, right: 510, top: 10, bottom: 148 };

const byId = (id) => document.getElementById(id);

function html(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function svg(tag, attributes, text = "") {
  const element = document.createElementNS(byId("token_gap").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function pagesCell(pages) {
  const states = ["held", "cached", "free"];
  const parts = states.map((state) => {
    const part = html("span", state);
    part.style.flexGrow = pages[state];
    part.style.minWidth = pages[state] ? "2px" : "0";
    return part;
  });
  return html("td", "pages", html("span", "bar", ...parts), states.map((state) => pages[state]).join(" / "));
}

function podRow(pod) {
  const numbers = [pod.running, pod.waiting, pod.backlog_tokens, pod.chunk_size === 0 ? "whole" : pod.chunk_size];
  return html(
    "tr",
    "",
    html("td", "", pod.role),
    html("td", "", pod.address),
    html("td", pod.ready ? "good" : "bad", pod.error ?? "ready"),
    ...numbers.map((value) => html("td", "number", String(value ?? ""))),
    pod.ready ? pagesCell(pod.pages) : html("td", ""),
  );
}

// The least of 1, 2 or 4 times a power of ten that reaches the value, so that its halves are round too.
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 10].find((factor) => factor * power >= value) * power;
}

function duration(seconds) {
  return seconds >= 1 ? `${+seconds.toPrecision(3)} s` : `${+(seconds * 1000).toPrecision(3)} ms`;
}

function drawPlot(plot, seconds, span) {
  const top = ceiling(Math.max(0.01, ...seconds.map(([, , worst]) => worst)));
  const x = (ago) => PLOT.right - (ago / span) * (PLOT.right - PLOT.left);
  const y = (value) => PLOT.bottom - (value / top) * (PLOT.bottom - PLOT.top);
  const marks = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? duration(value) : "0"),
  ]);
  for (let ago = 0; ago <= span; ago += 60) {
    const place = { x: x(ago), y: PLOT.bottom + 17, "text-anchor": ago ? "middle" : "end" };
    marks.push(svg("text", place, ago ? `-${ago / 60} min` : "now"));
  }
  for (const [ago, median, worst] of seconds) {
    for (const [kind, value] of Object.entries({ worst, median })) {
      marks.push(svg("circle", { class: kind, cx: x(ago), cy: y(value), r: 2.2 }));
      marks.at(-1).append(svg("title", {}, `${kind}: ${duration(value)}`));
    }
  }
  if (!seconds.length) {
    marks.push(svg("text", { x: x(span / 2), y: y(top * 0.7), "text-anchor": "middle" }, "No recent tokens"));
  }
  plot.replaceChildren(...marks);
}

function showState(text, isGood) {
  Object.assign(byId("state"), { textContent: text, className: `badge ${isGood ? "good" : "bad"}` });
}

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

async function refresh() {
  try {
    const [status, latency] = await Promise.all([get("status"), get("page/latency")]);
    byId("model").textContent = status.model;
    showState(status.ready ? "ready" : "not ready", status.ready);
    byId("pods").replaceChildren(...status.pods.map(podRow));
    for (const name of ["first_token", "token_gap"]) drawPlot(byId(name), latency[name], latency.span);
    document.body.classList.remove("stale");
  } catch (error) {
    showState(`no answer from the router: ${error.message}`, false);
    document.body.classList.add("stale");
  }
  setTimeout(refresh, PERIOD_MS);
}

refresh();
