//! Translates between the host's callbacks for a request and the core's [`Exchange`].

use hashbrown::HashMap;
use warmroute_core::decision::Decision;
use warmroute_core::exchange::{Action, Answer, Arrival, Body, Dispatch, Exchange};
use warmroute_core::head::{Head, Kind};
use warmroute_core::{Millis, headers};

use crate::host::{Buffer, ContextId, Flow, HeaderMap, Headers, Host};
use crate::worker::Worker;

enum Request {
    /// Not ours to route, or over.
    Passing,
    Routed(Exchange),
    /// Answered by us: nothing more of it may pass.
    Answered,
}

/// One plugin's open requests.
#[derive(Default)]
pub(crate) struct Requests(HashMap<ContextId, Request>);

impl Requests {
    pub(crate) fn create(&mut self, id: ContextId) {
        self.0.insert(id, Request::Passing);
    }

    pub(crate) fn has(&self, id: ContextId) -> bool {
        self.0.contains_key(&id)
    }

    fn exchange(&mut self, id: ContextId) -> Option<&mut Exchange> {
        match self.0.get_mut(&id)? {
            Request::Routed(exchange) => Some(exchange),
            Request::Passing | Request::Answered => None,
        }
    }

    pub(crate) fn request_headers(
        &mut self,
        id: ContextId,
        end: bool,
        worker: &mut Worker,
    ) -> Flow {
        worker.start();
        let fallback = worker.config.fallback();
        match read_head(worker) {
            Kind::Other => {}
            Kind::ListModels => {
                worker.catch_up();
                if let Some(answer) = Answer::models(&worker.router, fallback) {
                    self.answer(id, answer, worker);
                }
            }
            Kind::Inference(head) => {
                let body = if end || worker.config.header_only {
                    Body::Unread
                } else {
                    Body::Coming { limit: worker.config.max_held_bytes }
                };
                let arrival = Arrival::new(id.into(), head, fallback, worker.random.u64(..));
                self.0
                    .insert(id, Request::Routed(Exchange::open(arrival, body, &mut worker.router)));
            }
        }
        self.dispatch(id, worker);
        self.flow(id)
    }

    /// While a request is held, `size` counts all of its body so far.
    pub(crate) fn request_body(
        &mut self,
        id: ContextId,
        size: usize,
        end: bool,
        worker: &mut Worker,
    ) -> Flow {
        if let Some(exchange) = self.exchange(id)
            && let Some(read) = exchange.bytes_read()
        {
            let scan = |chunk: &[u8]| exchange.read_body(chunk);
            let unread = worker.host.read_buffer(Buffer::RequestBody, read..size, scan);
            if unread > 0 {
                exchange.skip_body(unread);
            }
            let is_early = exchange.body_arrived(end, &mut worker.router);
            worker.stats.early_picks.add(is_early.into());
            self.dispatch(id, worker);
        }
        self.flow(id)
    }

    fn flow(&self, id: ContextId) -> Flow {
        match self.0.get(&id) {
            Some(Request::Routed(exchange)) if exchange.is_held() => Flow::Pause,
            Some(Request::Answered) => Flow::Pause,
            _ => Flow::Continue,
        }
    }

    /// Sends on each request that can stop waiting. `current` is the context whose callback this is.
    fn dispatch(&mut self, current: ContextId, worker: &mut Worker) {
        if worker.router.waiting() == 0 {
            return;
        }
        let now = worker.host.now();
        while let Some(dispatch) = worker.dispatch(now) {
            let id = dispatch.id() as ContextId;
            if id == current {
                self.carry_out(id, dispatch, worker, now);
                continue;
            }
            if worker.host.enter(id) {
                self.carry_out(id, dispatch, worker, now);
                if self.flow(id) == Flow::Continue {
                    worker.host.resume_request();
                }
            }
            worker.host.enter(current);
        }
    }

    fn carry_out(&mut self, id: ContextId, dispatch: Dispatch, worker: &mut Worker, now: Millis) {
        let Some(exchange) = self.exchange(id) else { return };
        let action = exchange.dispatched(dispatch, &mut worker.router, now);
        if let Some(decision) = exchange.decision() {
            worker.stats.decided(decision.reason);
            if worker.config.filter_state {
                publish(&*worker.host, decision);
            }
        }
        if let Action::Answer(answer) = action {
            worker.stats.refused.add(1);
            self.answer(id, answer, worker);
        }
        if let Some(route) = self.exchange(id).and_then(|exchange| exchange.route()) {
            let set = |name, value: &str| worker.host.set_header(HeaderMap::Request, name, value);
            route.headers(usize::MAX, set);
        }
    }

    /// If the host will not answer, the request is forwarded instead of left to hang.
    fn answer(&mut self, id: ContextId, mut answer: Answer, worker: &mut Worker) {
        answer.headers.push(("content-type", "application/json".to_owned()));
        let headers = Headers::of(&answer.headers);
        if worker.host.respond(answer.status, answer.code, &headers, &answer.body) {
            self.end(id, Request::Answered, worker);
        }
    }

    pub(crate) fn response_headers(&mut self, id: ContextId, end: bool, worker: &mut Worker) {
        let Some(exchange) = self.exchange(id) else { return };
        let host = &*worker.host;
        let (status, upstream) = (host.status(), host.text_property("upstream\0address"));
        let now = host.now();
        exchange.responded(upstream.as_deref(), status.unwrap_or(0), &mut worker.router, now);
        let set = |name, value: &str| host.set_header(HeaderMap::Response, name, value);
        exchange.response_headers(&worker.router, set);
        if end { self.end(id, Request::Passing, worker) } else { worker.share(now) }
    }

    pub(crate) fn response_body(
        &mut self,
        id: ContextId,
        size: usize,
        end: bool,
        worker: &mut Worker,
    ) {
        let Some(exchange) = self.exchange(id) else { return };
        let mut events = Vec::new();
        let read = |chunk: &[u8]| events.extend(exchange.read_reply(chunk));
        worker.host.read_buffer(Buffer::ResponseBody, 0..size, read);
        for event in events {
            let now = worker.host.now();
            let is_urgent = exchange.on_reply(event, &mut worker.router, now);
            if is_urgent && !end {
                worker.share(now);
            }
        }
        if end {
            self.end(id, Request::Passing, worker);
        }
    }

    pub(crate) fn done(&mut self, id: ContextId, worker: &mut Worker) {
        self.end(id, Request::Passing, worker);
        self.0.remove(&id);
    }

    fn end(&mut self, id: ContextId, next: Request, worker: &mut Worker) {
        if let Some(Request::Routed(exchange)) = self.0.insert(id, next) {
            worker.end(exchange);
        }
    }
}

/// Reads the request's headers, and removes any that steer. Generated config has stripped those
/// already, but a recipe for another host may not have.
fn read_head(worker: &Worker) -> Kind {
    let strip = |name| worker.host.remove_header(HeaderMap::Request, name);
    let Some(all) = worker.host.headers(HeaderMap::Request) else {
        headers::STRIPPED.into_iter().for_each(strip);
        return Kind::Inference(Head::default());
    };
    for (name, _) in all.iter() {
        headers::STRIPPED.into_iter().filter(|steers| steers.as_bytes() == name).for_each(strip);
    }
    Kind::of(all.iter(), &worker.router.fleet().settings, |path| worker.config.covers(path))
}

/// Puts the essentials where Envoy's access log and trace tags can read them.
fn publish(host: &dyn Host, decision: &Decision) {
    host.set_property("warmroute_model", &headers::escape(&decision.model));
    host.set_property("warmroute_reason", decision.reason.as_str());
    host.set_property("warmroute_freshness", decision.freshness.as_str());
    if let Some(age) = decision.telemetry_age_ms {
        host.set_property("warmroute_telemetry_age_ms", &age.to_string());
    }
    if let Some(picked) = decision.picked() {
        host.set_property("warmroute_picked", &picked.endpoint);
        host.set_property("warmroute_predicted_cached_tokens", &picked.cached_tokens.to_string());
    }
}
