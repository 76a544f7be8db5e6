// Recent decisions, each of which opens into its cost breakdown.

import { UNKNOWN, bar, clipped, count, duration, el, percent, pill, row, table, target, wideRow, words } from "./dom.js";

const REASON_TONES = { prefix_affinity: "warm", session_affinity: "violet", least_load: "cool" };
const TERM_TONES = ["warn", "cool", "teal", "violet", "bad", "warm", "good"];

const COLUMNS = [
  ["Time", "", (r) => new Date(r.at_unix_ms).toLocaleTimeString("en-GB")],
  ["Request", "", (r) => clipped(r.request_id, "id")],
  ["Model", "", (r) => clipped(r.decision.model)],
  ["Served by", "", (r) => el("span", "id", r.served?.endpoint ?? UNKNOWN)],
  ["Reason", "", (r) => pill(REASON_TONES[r.decision.reason] ?? "bad", words(r.decision.reason))],
  ["Prompt", "number", (r) => count(r.usage.prompt_tokens ?? r.decision.prompt_tokens)],
  ["Predicted cached", "number", (r) => count(r.predicted_cached_tokens)],
  ["Actual cached", "number", (r) => count(r.usage.cached_tokens)],
  ["TTFT", "number", (r) => duration(r.ttft_ms)],
  ["Status", "number", (r) => el("span", r.status >= 400 ? "bad" : "", r.status ?? "client left")],
];

function breakdown({ decision, terms }) {
  const dearest = Math.max(1, ...decision.candidates.map((candidate) => candidate.cost));
  const causes = Object.keys(terms[0])
    .map((name, at) => [name, TERM_TONES[at % TERM_TONES.length]])
    .filter(([name]) => terms.some((split) => split[name] > 0));
  const columns = [
    ["Candidate", "", (c) => [el("span", "id", target(c)), " ", c.picked ? pill("good", "picked") : null]],
    ["Telemetry", "", (c) => `${c.freshness}, ${duration(c.telemetry_age_ms)}`],
    ["Cached", "number", (c) => count(c.cached_tokens)],
    ["Requests", "number", (c) => count(c.inputs.requests)],
    ["KV use", "number", (c) => percent(c.inputs.kv_usage)],
    ...causes.map(([name, tone]) => [el("span", `key ${tone}`, words(name)), "number", (c) => count(c.split[name])]),
    ["Cost", "number", (c) => el("b", "", count(c.cost))],
    ["", "", (c) => el("span", "stack", causes.map(([name, tone]) => bar(tone, c.split[name] / dearest)))],
  ];
  const candidates = decision.candidates.map((c, at) => ({ ...c, split: terms[at], picked: at === 0 }));
  return table(columns, candidates.map((candidate) => row(columns, candidate)));
}

function detail(record) {
  const { decision } = record;
  const excluded = decision.excluded.map(({ why, count: total, endpoints }) => {
    const more = total > endpoints.length ? ` and ${total - endpoints.length} more` : "";
    return el("p", "muted", `Excluded (${words(why)}): ${endpoints.join(", ")}${more}`);
  });
  const facts = [
    `Request ${record.request_id}`,
    record.session_id && `session ${record.session_id}`,
    `gateway ${record.gateway}`,
    `took ${duration(record.duration_ms)}`,
    decision.candidates.length > 0 && `the cheapest ${decision.candidates.length} of ${decision.candidate_count} candidates, costed in tokens of prefill`,
  ];
  const costs = decision.candidates.length > 0 ? breakdown(record) : null;
  const footer = el("p", "muted", facts.filter(Boolean).join(" · "));
  return wideRow(COLUMNS, "detail", el("p", "", record.summary), costs, excluded, footer);
}

function openable(record, onToggle) {
  const line = row(COLUMNS, record, "decision");
  line.tabIndex = 0;
  line.setAttribute("aria-expanded", false);
  const toggle = () => {
    const open = line.getAttribute("aria-expanded") !== "true";
    line.setAttribute("aria-expanded", open);
    if (open) line.after(detail(record));
    else line.nextSibling.remove();
    onToggle();
  };
  // Rows are replaced every second, and a click that spans a replacement would be lost.
  line.addEventListener("mousedown", (event) => event.button === 0 && toggle());
  line.addEventListener("keydown", (event) => event.key === "Enter" && toggle());
  return line;
}

export function decisions(records, searching, onToggle) {
  if (records.length > 0) return table(COLUMNS, records.map((record) => openable(record, onToggle)));
  return el("p", "empty", searching ? "No recent decision matches." : "A request appears here when it ends.");
}
