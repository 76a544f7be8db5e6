// The list of recent requests, and what to say when it is empty.

import {
  clipped, clock, count, duration, el, having, keyed, moment, pill, plural, quoted, reachable, row, scrolling,
  table, UNKNOWN, wideRow, words,
} from "./dom.js";
import { detail } from "./request.js";

const REASON_TONES = { prefix_affinity: "warm", session_affinity: "violet", least_load: "cool" };
const OUTCOME_TONES = { served: "", rejected: "muted", abandoned: "muted", bypassed: "warn", busy: "warn" };

/** Clients may use one id for many requests. */
export const keyOf = (record) => `${record.at_unix_ms} ${record.request_id}`;

function outcome({ result, status, attempts }) {
  const text = el("span", OUTCOME_TONES[result] ?? "bad", status ? `${result} ${status}` : result);
  return [text, attempts.length > 1 && [" ", pill("warn", "retried")]];
}

function opener({ at_unix_ms: at, request_id: id, isOpen }) {
  const attributes = { type: "button", "aria-expanded": isOpen, "aria-label": `${clock(at)}, request ${id}` };
  return having(attributes, el("button", "opener", clock(at)));
}

const COLUMNS = [
  ["Time", "", opener],
  ["Request", "", (r) => clipped(r.request_id, "id")],
  ["Model", "wide", (r) => clipped(r.unknown_model ?? r.decision.model)],
  ["Served by", "wide", (r) => el("span", "id", r.served?.endpoint ?? UNKNOWN)],
  ["Reason", "wide", (r) => pill(REASON_TONES[r.decision.reason] ?? "warn", words(r.decision.reason))],
  ["Prompt", "number wide", (r) => count(r.usage.prompt_tokens ?? r.decision.prompt_tokens)],
  ["Predicted", "number wide", (r) => count(r.predicted_cached_tokens)],
  ["Cached", "number wide", (r) => count(r.usage.cached_tokens)],
  ["Waited", "number wide", (r) => (r.wait_reason ? duration(r.queue_ms) : UNKNOWN)],
  ["TTFT", "number wide", (r) => duration(r.ttft_ms)],
  ["Outcome", "outcome", outcome],
];

/** The `open` record is listed even when it is no longer among `records`. */
export function decisions(records, open) {
  const isOpen = (record) => open != null && keyOf(record) === keyOf(open);
  const listed = open && !records.some(isOpen) ? [open, ...records] : records;
  const rows = listed.flatMap((record) => [
    keyed(keyOf(record), row(COLUMNS, { ...record, isOpen: isOpen(record) }, "decision")),
    isOpen(record) && keyed(`detail ${keyOf(record)}`, wideRow(COLUMNS, "detail", detail(record))),
  ]);
  return listed.length > 0 && scrolling("Recent requests", table(COLUMNS, rows));
}

/** Where else a request may be. */
export function notFound(what, id, { in_flight: inFlight, pools, records }) {
  const running = pools.reduce((sum, pool) => sum + pool.waiting, inFlight);
  const since = records.kept > 0 ? ` since ${moment(records.oldest_unix_ms)}` : "";
  const command = records.log && `warmroute explain --decisions ${quoted(records.log)} ${quoted(id)}`;
  return el(
    "div",
    "empty",
    el("p", "", `Nothing matches ${what} in the ${plural(records.kept, "request")} kept${since}.`),
    running > 0 && el("p", "", `It may be still running: ${plural(running, "request")} will be listed on ending.`),
    el("p", "", command ? "An older one is only in the decision log:" : "Older ones are kept only with --decisions FILE."),
    command && el("pre", "", command),
  );
}

export function firstRequest({ gateway_url: url, gateways, pools }) {
  const intro = "A request appears here when it ends.";
  if (gateways.length === 0 || pools.length === 0) return el("p", "empty", intro);
  const body = JSON.stringify({ model: pools[0].model, messages: [{ role: "user", content: "Hello" }] });
  const base = url ? reachable(url) : "$GATEWAY";
  const where = url ? `The gateway is at ${base}.` : "$GATEWAY is the listen URL that warmroute up printed.";
  const command = `curl "${base}/v1/chat/completions" -H 'content-type: application/json' \\\n  -d ${quoted(body)}`;
  return el("div", "empty", el("p", "", `${intro} ${where} Try:`), el("pre", "", command));
}
