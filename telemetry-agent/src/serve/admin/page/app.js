// Polls the agent and keeps the page current.

import { charts } from "./charts.js";
import { decisions } from "./decisions.js";
import { count, el } from "./dom.js";
import { gateways, isWell, pools } from "./fleet.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 10e3;
const DECISIONS = 15;
/** Rates cover this many of the timeline's steps. */
const RECENT_STEPS = 5;

const part = (id) => document.getElementById(id);
const isPaused = () => part("pause").getAttribute("aria-pressed") === "true";
const hasOpenDecision = () => part("decisions").querySelector(".detail") !== null;

async function get(path) {
  // A relative URL would inherit any `user:token@` of the page's own, which `fetch` refuses.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(response.status === 401 ? "token refused" : `status ${response.status}`);
  return response.json();
}

/** Leaves alone a part in which the user has selected text or focused a row. */
function show(id, ...children) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && part(id).contains(selection.anchorNode);
  if (selected || part(id).querySelector(":focus-visible")) return;
  const next = el("div", "", ...children);
  // Keeping what has not changed keeps its scroll position and tooltips too.
  if (next.innerHTML !== part(id).innerHTML) part(id).replaceChildren(...next.childNodes);
}

function setVerdict(tone, text) {
  part("verdict").className = `pill ${tone}`;
  if (part("verdict").textContent !== text) part("verdict").textContent = text;
  document.title = tone === "good" ? "warmroute" : `warmroute: ${text}`;
}

function verdict(status, replicas, recent) {
  const unwell = replicas.filter((replica) => !isWell(replica) && !replica.cordoned).length;
  if (!status.ready) return ["warn", "starting or on standby"];
  if (recent.some((point) => point.failed_open > 0)) return ["bad", "failing open"];
  if (status.gateways.length === 0) return ["warn", "no gateway connected"];
  if (unwell > 0) return ["warn", unwell === 1 ? "1 replica needs attention" : `${unwell} replicas need attention`];
  return status.shadow ? ["violet", "shadow mode"] : ["good", "routing"];
}

function showFleet(status, timeline) {
  const byTarget = status.pools.flatMap((pool) => pool.replicas).map((r) => [`${r.endpoint} ${r.rank}`, r]);
  const replicas = [...new Map(byTarget).values()];
  const [start, ...recent] = timeline.slice(-RECENT_STEPS - 1);
  const ended = recent.reduce((sum, point) => sum + point.requests, 0);
  const rate = recent.length > 0 ? (1e3 * ended) / (recent.at(-1).at_unix_ms - start.at_unix_ms) : 0;
  const totals = [
    ["requests/s", rate < 100 ? rate.toFixed(1) : count(rate)],
    ["in flight", count(status.in_flight)],
    ["replicas", `${replicas.filter(isWell).length}/${replicas.length}`],
    [status.gateways.length === 1 ? "gateway" : "gateways", count(status.gateways.length)],
  ];
  setVerdict(...verdict(status, replicas, recent));
  show("version", status.version);
  show("totals", ...totals.map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value))));
  show("problems", ...status.problems.map((problem) => el("li", "", problem)));
  show("charts", ...charts(timeline));
  show("pools", ...pools(status));
  show("gateways", gateways(status));
}

async function showDecisions() {
  const contains = part("search").value.trim();
  const records = await get(`api/decisions?${new URLSearchParams({ contains, limit: DECISIONS })}`);
  if (hasOpenDecision() || contains !== part("search").value.trim()) return;
  show("decisions", decisions(records, contains !== "", () => (part("held").hidden = !hasOpenDecision())));
}

function showFailure(error) {
  document.body.classList.add("offline");
  setVerdict("bad", `agent unreachable (${error.message})`);
}

async function poll() {
  if (!isPaused()) {
    try {
      const [status, timeline] = await Promise.all([get("api/status"), get("api/timeline"), showDecisions()]);
      document.body.classList.remove("offline");
      showFleet(status, timeline);
    } catch (error) {
      showFailure(error);
    }
  }
  setTimeout(poll, PERIOD_MS);
}

part("pause").addEventListener("click", () => part("pause").setAttribute("aria-pressed", !isPaused()));
part("search").addEventListener("input", () => {
  part("decisions").querySelectorAll(".detail").forEach((detail) => detail.remove());
  part("held").hidden = true;
  showDecisions().catch(showFailure);
});
poll();
