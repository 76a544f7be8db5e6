//! One request and its reply. The request is held only until a pick can be made; neither body is
//! ever changed, and the reply is never held.

use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action;
use warmroute_core::decision::{Decision, Reason};
use warmroute_core::flight::Flight;
use warmroute_core::head::{Head, Kind};
use warmroute_core::hold::{Upload, Verdict};
use warmroute_core::pick::Pick;
use warmroute_core::refusal::Refusal;
use warmroute_core::request::{Api, RequestFacts};
use warmroute_core::usage::UsageReader;
use warmroute_core::{Millis, headers};

use crate::head;
use crate::host::{self, BufferType, MapType};
use crate::root::Handle;
use crate::worker::Worker;

struct Reply {
    flight: Flight,
    usage: UsageReader,
    streamed: bool,
    started: bool,
    awaits_id: bool,
}

#[derive(Default)]
enum Phase {
    /// Not routed by us, or finished.
    #[default]
    Idle,
    Holding(Box<Upload>),
    Forwarded(Box<Reply>),
    /// Answered by us: nothing more of the request may pass.
    Answered,
}

pub(crate) struct Exchange {
    worker: Handle,
    state: State,
}

#[derive(Default)]
struct State {
    head: Head,
    phase: Phase,
}

impl Exchange {
    pub(crate) fn new(worker: Handle) -> Self {
        Self { worker, state: State::default() }
    }

    fn step(&mut self, act: impl FnOnce(&mut State, &mut Worker)) {
        self.worker.with(|worker| act(&mut self.state, worker));
    }

    fn step_request(&mut self, act: impl FnOnce(&mut State, &mut Worker)) -> Action {
        self.step(act);
        match self.state.phase {
            Phase::Holding(_) | Phase::Answered => Action::Pause,
            Phase::Idle | Phase::Forwarded(_) => Action::Continue,
        }
    }
}

impl HttpContext for Exchange {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        self.step_request(|state, worker| state.request_headers(worker, end))
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        self.step_request(|state, worker| state.request_body(worker, size, end))
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        self.step_request(|state, worker| state.stop_holding(worker, None))
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        self.step(|state, worker| state.response_headers(worker, end));
        Action::Continue
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        self.step(|state, worker| state.response_body(worker, size, end));
        Action::Continue
    }
}

impl Context for Exchange {
    fn on_done(&mut self) -> bool {
        self.step(State::finish);
        true
    }
}

impl State {
    fn request_headers(&mut self, worker: &mut Worker, end: bool) {
        worker.start();
        match head::read(&worker.config, &worker.router.fleet().settings) {
            Kind::Other => {}
            Kind::ListModels => {
                worker.catch_up();
                let fleet = worker.router.fleet();
                let ours = worker.config.owns_routes() || !fleet.pools.is_empty();
                if ours && host::respond(200, "warmroute_models", Vec::new(), &fleet.models_json())
                {
                    self.phase = Phase::Answered;
                }
            }
            Kind::Inference(head) => {
                self.head = head;
                if !end
                    && !worker.config.header_only
                    && let Some(upload) = Upload::begin(&self.head, &worker.router)
                {
                    self.phase = Phase::Holding(Box::new(upload));
                } else {
                    self.decide(worker, RequestFacts::default(), None);
                }
            }
        }
    }

    /// While a request is held, `size` counts all of its body so far.
    fn request_body(&mut self, worker: &mut Worker, size: usize, end: bool) {
        let Phase::Holding(upload) = &mut self.phase else { return };
        let unread = upload.held()..size;
        let bytes = unread.len();
        worker.held_bytes += bytes;
        upload.grow(bytes, |scanner| {
            host::read_buffer(BufferType::HttpRequestBody, unread, |chunk| scanner.feed(chunk))
        });
        if end {
            return self.stop_holding(worker, None);
        }

        let limit = worker.config.max_held_bytes;
        match upload.verdict(&self.head, &worker.router, worker.held_bytes, limit) {
            Verdict::Wait => {}
            Verdict::PickEarly => {
                worker.stats.early_picks.add(1);
                self.stop_holding(worker, None);
            }
            Verdict::CutShort(refusal) => self.stop_holding(worker, Some(refusal)),
        }
    }

    /// Decides on what has been seen. `cut_short` says why, if no pool can be told from that.
    fn stop_holding(&mut self, worker: &mut Worker, cut_short: Option<Refusal>) {
        match std::mem::take(&mut self.phase) {
            Phase::Holding(upload) => {
                worker.held_bytes = worker.held_bytes.saturating_sub(upload.held());
                let facts = upload.finish(&mut self.head);
                self.decide(worker, facts, cut_short);
            }
            other => self.phase = other,
        }
    }

    fn decide(&mut self, worker: &mut Worker, mut facts: RequestFacts, cut_short: Option<Refusal>) {
        let head = &self.head;
        head.complete(&mut facts);
        let query = head.query(&facts, worker.random.u64(..));

        // Nothing slow may come between catching up and sharing, or two workers pick blind.
        let now = host::now();
        worker.catch_up();
        let mut pick = worker.router.pick(&query, now);
        let ours_to_refuse =
            worker.config.owns_routes() || pick.decision.reason == Reason::PoolSaturated;
        let refusal = pick
            .refusal
            .take()
            .filter(|_| ours_to_refuse)
            .map(|refusal| cut_short.unwrap_or(refusal));
        let steering = Steering::of(&pick);
        let flight = Flight::begin(&mut worker.router, pick, now, &mut worker.changes);
        worker.share(now);

        worker.stats.decided(flight.decision().reason);
        if worker.config.filter_state {
            publish(flight.decision());
        }
        let awaits_id = head.api == Some(Api::Responses);
        let mut reply = Box::new(Reply {
            flight,
            usage: UsageReader::new(head.api),
            streamed: facts.stream,
            started: false,
            awaits_id,
        });
        let answered =
            refusal.is_some_and(|refusal| refuse(worker, &mut reply.flight, &refusal, now));
        self.phase = Phase::Forwarded(reply);
        if answered {
            self.finish(worker);
            self.phase = Phase::Answered;
        } else {
            steering.apply();
        }
    }

    fn response_headers(&mut self, worker: &mut Worker, end: bool) {
        let Phase::Forwarded(reply) = &mut self.phase else { return };
        let status = host::header(MapType::HttpResponseHeaders, ":status")
            .and_then(|status| str::from_utf8(&status).ok()?.parse().ok());
        let upstream = host::property("upstream\0address");
        let now = host::now();
        reply.flight.responded(
            &mut worker.router,
            upstream.as_deref(),
            status.unwrap_or(0),
            now,
            &mut worker.changes,
        );
        if worker.router.fleet().settings.response_headers {
            reply.flight.response_headers(|name, value| {
                host::set_header(MapType::HttpResponseHeaders, name, value);
            });
        }
        if end { self.finish(worker) } else { worker.share(now) }
    }

    /// This runs for every streamed token, so after the first it only looks for usage.
    fn response_body(&mut self, worker: &mut Worker, size: usize, end: bool) {
        let Phase::Forwarded(reply) = &mut self.phase else { return };
        host::read_buffer(BufferType::HttpResponseBody, 0..size, |bytes| reply.usage.feed(bytes));
        let is_first = size > 0 && !std::mem::replace(&mut reply.started, true);
        let id = reply.awaits_id.then(|| reply.usage.response_id()).flatten();
        if !is_first && id.is_none() && !end {
            return;
        }
        let now = host::now();
        if is_first {
            reply.flight.first_token(&mut worker.router, now, &mut worker.changes);
        }
        if let Some(id) = id {
            reply.awaits_id = false;
            reply.flight.stored(&mut worker.router, id, now, &mut worker.changes);
        }
        // A reply that is not streamed is about to end, and one write can then carry both changes.
        if end {
            self.finish_at(worker, now);
        } else if reply.streamed || id.is_some() {
            worker.share(now);
        }
    }

    fn finish(&mut self, worker: &mut Worker) {
        if !matches!(self.phase, Phase::Idle) {
            self.finish_at(worker, host::now());
        }
    }

    fn finish_at(&mut self, worker: &mut Worker, now: Millis) {
        match std::mem::take(&mut self.phase) {
            Phase::Holding(upload) => {
                worker.held_bytes = worker.held_bytes.saturating_sub(upload.held())
            }
            Phase::Forwarded(reply) => {
                let usage = reply.usage.usage();
                let mut record =
                    reply.flight.finish(&mut worker.router, usage, now, &mut worker.changes);
                worker.share(now);
                record.request_id = std::mem::take(&mut self.head.request_id);
                record.session_id = self.head.session_id.take();
                worker.record(record, now);
            }
            Phase::Idle | Phase::Answered => {}
        }
    }
}

/// The request headers that carry a pick to Envoy's router.
struct Steering([(&'static str, Option<String>); 4]);

impl Steering {
    fn of(pick: &Pick) -> Self {
        let destinations = pick.destinations();
        Self([
            (headers::POOL, pick.pool().map(str::to_owned)),
            (headers::DESTINATION, (!destinations.is_empty()).then(|| destinations.join(","))),
            (headers::RANK, pick.rank().map(|rank| rank.to_string())),
            (headers::PREFILLER, pick.prefiller().map(str::to_owned)),
        ])
    }

    fn apply(self) {
        for (name, value) in self.0 {
            if let Some(value) = value {
                host::set_header(MapType::HttpRequestHeaders, name, &headers::escape(&value));
            }
        }
    }
}

/// Answers the request. If the host will not, it is forwarded instead of left to hang.
fn refuse(worker: &mut Worker, flight: &mut Flight, refusal: &Refusal, now: Millis) -> bool {
    worker.stats.refused.add(1);
    flight.responded(&mut worker.router, None, refusal.status, now, &mut worker.changes);
    let mut headers =
        Vec::from_iter(refusal.retry_after().map(|wait| ("retry-after", wait.to_owned())));
    if worker.router.fleet().settings.response_headers {
        flight.response_headers(|name, value| headers.push((name, value.to_owned())));
    }
    host::respond(refusal.status, refusal.code, headers, &refusal.body())
}

/// Puts the essentials where Envoy's access log and trace tags can read them.
fn publish(decision: &Decision) {
    host::set_property("warmroute_model", &headers::escape(&decision.model));
    host::set_property("warmroute_reason", decision.reason.as_str());
    host::set_property("warmroute_freshness", decision.freshness.as_str());
    if let Some(age) = decision.telemetry_age_ms {
        host::set_property("warmroute_telemetry_age_ms", &age.to_string());
    }
    if let Some(picked) = decision.picked() {
        host::set_property("warmroute_picked", &picked.endpoint);
        host::set_property("warmroute_predicted_cached_tokens", &picked.cached_tokens.to_string());
    }
}
