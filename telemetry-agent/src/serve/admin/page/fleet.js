// The pools, their replicas and the gateways.

import { UNKNOWN, bar, clipped, count, duration, el, percent, pill, row, table, target, wideRow } from "./dom.js";

export const isWell = (replica) =>
  replica.freshness === "fresh" && replica.health !== "unhealthy" && !replica.ejected;

function state(replica) {
  const pills = [];
  if (replica.health === "unhealthy") pills.push(pill("bad", "unhealthy"));
  else pills.push(pill(replica.freshness === "fresh" ? "good" : "warn", replica.freshness));
  if (replica.ejected) pills.push(pill("bad", "ejected"));
  if (replica.cordoned) pills.push(pill("violet", replica.drained ? "cordoned, empty" : "cordoned, draining"));
  if (replica.role !== "aggregated") pills.push(pill("muted", replica.role));
  return pills;
}

function engine(replica) {
  const element = el("span", "", replica.engine ?? UNKNOWN, " ", el("span", "muted", replica.version));
  if (replica.hints.length > 0) element.append(el("span", "muted", " ⓘ"));
  element.title = replica.hints.join("\n");
  return element;
}

const meter = (text, share, tone) => [text, el("span", "meter", bar(tone, share ?? 0))];

function pool({ model, replicas }) {
  const busiest = Math.max(4, ...replicas.map((replica) => replica.in_flight));
  const columns = [
    ["Replica", "", (r) => el("span", "id", target(r))],
    ["Ref", "", (r) => clipped(r.backend_ref)],
    ["Engine", "", engine],
    ["State", "", state],
    ["Age", "number", (r) => duration(r.age_ms)],
    ["In flight", "number", (r) => meter(count(r.in_flight), r.in_flight / busiest, "cool")],
    ["Queue", "number measured", (r) => count(r.queue_depth)],
    ["KV use", "number measured", (r) => meter(percent(r.kv_usage), r.kv_usage, r.kv_usage > 0.8 ? "bad" : "teal")],
    ["Hit rate", "number measured", (r) => meter(percent(r.prefix_hit_rate), r.prefix_hit_rate, "warm")],
    ["Mean TTFT", "number measured", (r) => duration(r.ttft && 1e3 * r.ttft.mean_seconds)],
  ];
  const rows = replicas.flatMap((replica) => {
    const main = row(columns, replica, replica.freshness === "fresh" ? "" : "outdated");
    if (!replica.problem) return [main];
    const { cause, fix } = replica.problem;
    return [main, wideRow(columns, "note", el("span", "warn", cause), el("span", "muted", ` · ${fix}`))];
  });
  const tally = el("span", "muted", `${replicas.filter(isWell).length} of ${replicas.length} fresh and healthy`);
  const body = rows.length > 0 ? table(columns, rows) : el("p", "empty", "No replica has been found.");
  return el("section", "card", el("div", "heading", el("h2", "", model), tally), el("div", "scroll", body));
}

export const pools = (status) => status.pools.map(pool);

export function gateways(status) {
  if (status.gateways.length === 0) return el("p", "empty", "No gateway is connected.");
  const columns = [
    ["Name", "", (g) => clipped(g.name)],
    ["From", "", (g) => el("span", "id", g.peer)],
    ["Filter", "", (g) => clipped(g.filter_version)],
    ["Module SHA-256", "", (g) => el("span", "id", g.module_sha256 || UNKNOWN)],
    ["Connected for", "number", (g) => duration(g.connected_ms)],
  ];
  return table(columns, status.gateways.map((gateway) => row(columns, gateway)));
}
