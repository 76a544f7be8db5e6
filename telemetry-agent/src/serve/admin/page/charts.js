// Small line charts of the agent's timeline.

import { count, duration, el, percent } from "./dom.js";

const CHARTS = [
  { title: "Load", format: count, lines: { in_flight: "in flight", queued: "queued" } },
  { title: "Time to first token", format: duration, lines: { ttft_p50_ms: "p50", ttft_p95_ms: "p95" } },
  { title: "Prompt reuse", format: percent, top: 1, band: true, lines: { predicted_reuse: "predicted", observed_reuse: "actual" } },
];
const TONES = ["cool", "warm"];
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [400, 120, 48, 398, 8, 102];
const LEAST_SPAN_MS = 60e3;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** The first round number at or above `value` whose half is whole. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  return [2, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= value);
}

function plot({ title, format, top, band, lines }, points) {
  const fields = Object.keys(lines);
  top ??= ceiling(Math.max(0, ...points.flatMap((point) => fields.map((field) => point[field] ?? 0))));
  const end = points.at(-1)?.at_unix_ms ?? 0;
  const span = Math.max(end - (points[0]?.at_unix_ms ?? 0), LEAST_SPAN_MS);
  const x = (point) => RIGHT - ((RIGHT - LEFT) * (end - point.at_unix_ms)) / span;
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / top;
  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 6, y: y(value) + 3, "text-anchor": "end" }, format(value)),
  ]);
  // An unknown value leaves a gap, and a lone one shows as a dot.
  const paths = fields.map((field, line) => {
    const steps = points.map((point, at) => {
      if (point[field] == null) return "";
      const place = `${x(point).toFixed(1)} ${y(point[field]).toFixed(1)}`;
      return points[at - 1]?.[field] == null ? `M${place}h0` : `L${place}`;
    });
    // A good prediction would hide under the outcome, so it is drawn as a band around it.
    const look = band && line === 0 ? "band" : "";
    return svg("path", { class: `${TONES[line]} ${look}`, d: steps.join("") });
  });
  return svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    ...grid,
    ...paths,
    svg("text", { x: LEFT, y: HEIGHT - 3 }, `${duration(Math.round(span / 1e3) * 1e3)} ago`),
    svg("text", { x: RIGHT, y: HEIGHT - 3, "text-anchor": "end" }, "now"),
  );
}

export function charts(points) {
  return CHARTS.map((chart) => {
    const keys = Object.entries(chart.lines).map(([field, label], line) => {
      const latest = points.slice(-5).findLast((point) => point[field] != null)?.[field];
      return el("span", `key ${TONES[line]}`, `${label} `, el("b", "", chart.format(latest)));
    });
    return el("div", "card", el("div", "heading", el("h2", "", chart.title), keys), plot(chart, points));
  });
}
