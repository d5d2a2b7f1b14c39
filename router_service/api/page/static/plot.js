// A latency's last minutes, on a log axis so that one outlier doesn't flatten the rest.

import { byId, html, show, svg } from "./dom.js";
import { duration } from "./words.js";

const MARGIN = { left: 56, right: 6, top: 10, bottom: 22 };
const FLOOR_S = 0.001; // accepted drafts come together, with gaps near 0
const CURRENT_S = 3;

// Each of `seconds` is [seconds ago, median, worst]. It draws in pixels, so labels keep their size.
export function drawPlot(name, seconds, span) {
  const plot = byId(name);
  const [right, bottom] = [plot.clientWidth - MARGIN.right, plot.clientHeight - MARGIN.bottom];
  const power = (value) => Math.log10(Math.max(FLOOR_S, value));
  const low = Math.floor(Math.min(-2, ...seconds.map(([, median]) => power(median))));
  const high = Math.ceil(Math.max(-1, ...seconds.map(([, , worst]) => power(worst))));
  const x = (ago) => right - (ago / span) * (right - MARGIN.left);
  const y = (value) => bottom - ((power(value) - low) / (high - low)) * (bottom - MARGIN.top);

  const marks = [];
  for (let each = low; each <= high; each++) {
    const level = y(10 ** each);
    marks.push(
      svg("line", { x1: MARGIN.left, x2: right, y1: level, y2: level }),
      svg("text", { x: MARGIN.left - 6, y: level + 4, "text-anchor": "end" }, duration(10 ** each)),
    );
  }
  for (let ago = 0; ago <= span; ago += 60) {
    const place = { x: x(ago), y: bottom + 18, "text-anchor": ago ? "middle" : "end" };
    marks.push(svg("text", place, ago ? `-${ago / 60} min` : "now"));
  }
  for (const [ago, median, worst] of seconds) {
    for (const [kind, value] of Object.entries({ worst, median })) {
      const dot = { class: kind, cx: x(ago), cy: y(value), r: 2.2 };
      marks.push(svg("circle", dot, svg("title", {}, `${kind}: ${duration(value)}`)));
    }
  }
  show(plot, ...marks);

  if (!seconds.length) return show(byId(`${name}_now`), "No recent tokens");
  const [ago, median, worst] = seconds.at(-1);
  const keys = Object.entries({ median, worst }).map(([kind, value]) =>
    html("span", { class: `key ${kind}` }, ` ${kind} ${duration(value)}`),
  );
  show(byId(`${name}_now`), ago <= CURRENT_S ? "Now" : "Last", ...keys);
}
