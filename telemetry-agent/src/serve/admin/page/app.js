// Polls the agent, keeps the page current, and says so whenever it is not.

import { charts, perSecond } from "./charts.js";
import { decisions, firstRequest, keyOf, notFound } from "./decisions.js";
import { clock, count, duration, el, rate, target } from "./dom.js";
import { gateways, pools } from "./fleet.js";
import { patch } from "./patch.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 10e3;
/** Figures older than this are marked as old. */
const OLD_MS = 4000;
const DECISIONS = 15;
/** The rate of requests covers this many of the timeline's steps. */
const RECENT_STEPS = 5;
const TONES = { good: "good", warning: "warn", bad: "bad" };

/** What the agent last said, and when; or why it could not be asked. */
const heard = { status: null, timeline: [], at: null, error: null };
/** The requests on show, the search that found them, and when. */
const list = { records: [], search: null, at: null };
/** The request that the URL names, once the agent has been asked for it. */
const linked = { record: null, isMissing: false };

const part = (id) => document.getElementById(id);
const isPaused = () => part("pause").getAttribute("aria-pressed") === "true";
const show = (id, ...children) => patch(part(id), [...el("div", "", ...children).childNodes]);

// The view is in the fragment, which keeps ids and searches out of proxies' logs.
const view = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function changeView(changes) {
  const next = Object.entries({ ...view(), ...changes }).filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(next)}`);
}

async function get(path, query = {}) {
  // A relative URL would inherit any `user:token@` of the page's own, which `fetch` refuses.
  const url = new URL(`${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(response.status === 401 ? "token refused" : `status ${response.status}`);
  return response.json();
}

/** Why the list of requests must not move now, if it must not. */
function reasonToHold() {
  const area = part("decisions");
  if (list.records.length === 0) return null;
  if (linked.record) return "one is open";
  if (!getSelection().isCollapsed && area.contains(getSelection().anchorNode)) return "text is selected";
  if (area.querySelector(":focus-visible")) return "it has the focus";
  return matchMedia("(hover: hover)").matches && area.matches(":hover") ? "the pointer is over it" : null;
}

async function loadList() {
  const search = view().q ?? "";
  const mayMove = () => search !== list.search || !reasonToHold();
  if (!mayMove()) return;
  const records = await get("api/decisions", { contains: search, limit: DECISIONS });
  if (search === (view().q ?? "") && mayMove()) Object.assign(list, { records, search, at: Date.now() });
}

async function loadLinked() {
  const { request, at } = view();
  if (!request || linked.record) return;
  const records = await get("api/decisions", { request_id: request, limit: 1000 });
  if (request !== view().request) return;
  const record = at ? records.find((found) => `${found.at_unix_ms}` === at) : records[0];
  Object.assign(linked, { record, isMissing: !record });
}

/** Why the figures are not current, if they are not. */
function staleness() {
  if (isPaused()) return ["muted", "paused"];
  if (heard.error) return ["bad", `agent unreachable (${heard.error.message})`];
  if (!heard.status) return ["muted", "connecting"];
  return Date.now() - heard.at > OLD_MS ? ["warn", "waiting for the agent"] : null;
}

function showVerdict() {
  const stale = staleness();
  const [tone, text] = stale ?? [TONES[heard.status.verdict.level], heard.status.verdict.text];
  part("verdict").className = `pill ${tone}`;
  part("verdict").disabled = stale !== null || tone === "good";
  show("verdict", text);
  document.title = tone === "good" ? "warmroute" : `warmroute: ${text}`;

  const isOld = stale !== null && heard.status !== null;
  document.body.classList.toggle("old", isOld);
  const age = duration(Math.max(1e3, Math.round((Date.now() - heard.at) / 1e3) * 1e3));
  show("age", isOld && `These figures are from ${clock(heard.at)}, ${age} ago.`);
  const why = reasonToHold();
  show("held", why && `Held since ${clock(list.at)} while ${why}`);
}

function showFleet() {
  const { status, timeline } = heard;
  const replicas = [...new Map(status.pools.flatMap((pool) => pool.replicas).map((r) => [target(r), r])).values()];
  const totals = [
    ["requests/s", rate(perSecond(timeline.slice(-RECENT_STEPS - 1), "requests") ?? 0)],
    ["in flight", count(status.in_flight)],
    ["waiting", count(status.pools.reduce((sum, pool) => sum + pool.waiting, 0))],
    ["replicas", `${replicas.filter((r) => !r.needs_attention && !r.cordoned).length}/${replicas.length}`],
    [status.gateways.length === 1 ? "gateway" : "gateways", count(status.gateways.length)],
  ];
  part("shadow").hidden = !status.shadow;
  show("version", status.version);
  show("totals", ...totals.map(([name, value]) => el("div", "", el("dt", "", name), el("dd", "", value))));
  show("problems", ...status.problems.map((problem) => el("li", "", problem)));
  show("charts", charts(timeline));
  show("pools", pools(status));
  show("gateways", gateways(status));
}

function showRequests() {
  const { status } = heard;
  const { request } = view();
  const isEmpty = list.search !== null && list.records.length === 0 && !request;
  show("missing", linked.isMissing && notFound(`request ${request}`, request, status));
  show(
    "decisions",
    decisions(list.records, linked.record),
    isEmpty && (list.search ? notFound(`“${list.search}”`, list.search, status) : firstRequest(status)),
  );
}

function showAll() {
  if (heard.status) {
    showFleet();
    showRequests();
  }
  showVerdict();
}

async function loadFleet() {
  const [status, timeline] = await Promise.all([get("api/status"), get("api/timeline")]);
  if (!isPaused()) Object.assign(heard, { status, timeline, at: Date.now(), error: null });
}

async function refresh(...loads) {
  try {
    await Promise.all(loads.map((load) => load()));
  } catch (error) {
    heard.error = error;
  }
  showAll();
}

async function poll() {
  if (!isPaused()) await refresh(loadFleet, loadList, loadLinked);
  setTimeout(poll, PERIOD_MS);
}

function openRequest(record) {
  Object.assign(linked, { record, isMissing: false });
  changeView({ request: record?.request_id, at: record?.at_unix_ms });
  showAll();
}

function search(text) {
  changeView({ q: text.trim() });
  openRequest(null);
  return refresh(loadList);
}

function goTo(element) {
  element.scrollIntoView({ block: "center" });
  element.focus({ preventScroll: true });
}

/** Shows what the verdict is about. */
async function followVerdict() {
  const { verdict, problems, gateways: connected } = heard.status;
  const find = (within, selector, key) => [...within.querySelectorAll(selector)].find((e) => e.dataset.key === key);
  const pool = find(part("pools"), "section", verdict.model);
  const replica = pool && find(pool, ".replica", verdict.replica);
  if (verdict.search) {
    part("search").value = verdict.search;
    await search(verdict.search);
  }
  const elsewhere = problems.length > 0 && connected.length > 0 ? "problems" : "gateways";
  goTo(replica ?? (verdict.search ? part("search") : (pool ?? part(elsewhere))));
}

async function followUrl() {
  part("search").value = view().q ?? "";
  Object.assign(linked, { record: null, isMissing: false });
  await refresh(loadFleet, loadList, loadLinked);
  if (view().request || view().q) part("requests").scrollIntoView();
}

part("pause").addEventListener("click", () => {
  part("pause").setAttribute("aria-pressed", !isPaused());
  showVerdict();
});
part("verdict").addEventListener("click", followVerdict);
part("search").addEventListener("input", () => search(part("search").value));
part("decisions").addEventListener("click", ({ target: clicked }) => {
  const key = clicked.closest(".decision")?.dataset.key;
  // A drag that selects an id ends in a click too.
  if (!key || (!clicked.closest("button") && !getSelection().isCollapsed)) return;
  const isOpen = linked.record && keyOf(linked.record) === key;
  openRequest(isOpen ? null : list.records.find((record) => keyOf(record) === key));
});
addEventListener("hashchange", followUrl);
setInterval(showVerdict, PERIOD_MS);
followUrl().then(() => setTimeout(poll, PERIOD_MS));
