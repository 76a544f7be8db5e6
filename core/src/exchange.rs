//! One request, from its headers to its record. The host tells an [`Exchange`] what happened, and
//! carries out the [`Action`]s that it gets back.
//!
//! ```text
//! reading ─▶ waiting ─▶ sent ─▶ answering ─▶ ended
//! ```
//!
//! Every routed request waits in its router, if only for an instant, so that a timer can reach it.
//! After any event the host calls [`Router::dispatch`] until that yields nothing, hands each
//! [`Dispatch`] to its exchange, and shares [`Router::updates`] with its peers. However a request
//! ends, the host calls [`Exchange::end`].

mod answer;
mod dispatch;
mod events;
pub mod flight;
mod held;
mod rename;
mod request;
mod retry;

use std::mem;

use smallvec::SmallVec;

pub use self::answer::Answer;
pub use self::dispatch::{Dispatch, Offer};
pub use self::events::{Action, End, Read, ReplyEvent, Response};
use self::flight::Flight;
pub use self::held::HeldBytes;
pub(crate) use self::held::HeldTotal;
pub use self::rename::Rename;
pub(crate) use self::request::Request;
pub use self::request::{Arrival, Body, Fallback, Subset};
pub(crate) use self::retry::RetryBudget;
pub use self::retry::{RetryPlan, Try, Verdict};
use crate::Millis;
use crate::decision::{Decision, DecisionRecord};
use crate::head::Head;
use crate::hold::{self, Upload};
use crate::outcome::Outcome;
use crate::pick::Pick;
use crate::request::{Api, Usage};
use crate::router::Router;
use crate::routing::route::DESTINATIONS;
pub use crate::routing::route::Route;
use crate::usage::UsageReader;

/// The most replicas that are asked for a stored response whose home is not known.
const LONGEST_SEARCH: usize = 10;

/// A request's whole life.
#[derive(Debug)]
#[must_use = "an exchange holds its charge until `end` is called"]
pub struct Exchange {
    id: u64,
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    Reading(Box<Reading>),
    /// The router has the request.
    Waiting,
    Sent(Box<Sent>),
    Ended,
}

#[derive(Debug)]
struct Reading {
    request: Box<Request>,
    upload: Upload,
    limit: usize,
}

#[derive(Debug)]
struct Sent {
    flight: Flight,
    head: Head,
    retry_plan: Option<RetryPlan>,
    /// How many of the plan's failures have been acted on.
    failed_tries: usize,
    /// Whether any further try is stopped before it reaches its replica.
    is_spent: bool,
    reader: UsageReader,
    /// Outranks what the reader finds.
    usage: Option<Usage>,
    has_body: bool,
    has_first_token: bool,
    has_error: bool,
    is_stored: bool,
}

impl Sent {
    fn new(flight: Flight, head: Head, retry_plan: Option<RetryPlan>) -> Box<Self> {
        Box::new(Self {
            flight,
            retry_plan,
            failed_tries: 0,
            is_spent: false,
            reader: UsageReader::new(head.api),
            head,
            usage: None,
            has_body: false,
            has_first_token: false,
            has_error: false,
            is_stored: false,
        })
    }
}

impl Exchange {
    /// A request's headers arrived.
    pub fn open(arrival: Arrival, body: Body, router: &mut Router, now: Millis) -> (Self, Read) {
        let id = arrival.id;
        let mut request = Box::new(Request::new(arrival, router));
        match (body, Upload::begin(&request.head, router)) {
            (Body::Coming { limit }, Some(upload)) => {
                let reading = Box::new(Reading { request, upload, limit });
                return (Self { id, phase: Phase::Reading(reading) }, Read::default());
            }
            (Body::Scanned(facts), _) => (request.facts, request.is_whole) = (facts, true),
            (Body::Withheld(why), Some(_)) => request.cut_short = Some(why),
            _ => {}
        }
        let rename = Rename::of(&request.head, None, None, router);
        router.enqueue(request, now);
        (Self { id, phase: Phase::Waiting }, Read { is_early: false, rename })
    }

    /// A request that its host picked for by itself, and has sent.
    pub fn sent(pick: Pick, router: &mut Router, now: Millis) -> Self {
        let flight = Flight::launch(router, pick, now);
        Self { id: 0, phase: Phase::Sent(Sent::new(flight, Head::default(), None)) }
    }

    /// How much of the body has been read, while more is wanted.
    pub fn bytes_read(&self) -> Option<usize> {
        match &self.phase {
            Phase::Reading(reading) => Some(reading.upload.held()),
            _ => None,
        }
    }

    /// Whether the host must go on holding the request back.
    pub fn is_held(&self) -> bool {
        matches!(self.phase, Phase::Reading(_) | Phase::Waiting)
    }

    /// More of the body arrived. Follow it with [`Exchange::body_arrived`].
    pub fn read_body(&mut self, chunk: &[u8]) {
        if let Phase::Reading(reading) = &mut self.phase {
            reading.request.held.add(chunk.len());
            reading.upload.feed(chunk);
        }
    }

    /// More of the body arrived, which the host could not read.
    pub fn skip_body(&mut self, bytes: usize) {
        if let Phase::Reading(reading) = &mut self.phase {
            reading.request.held.add(bytes);
            reading.upload.skip(bytes);
        }
    }

    /// The body has been read as far as it has come. Gives `None` while more is wanted.
    pub fn body_arrived(
        &mut self,
        is_whole: bool,
        router: &mut Router,
        now: Millis,
    ) -> Option<Read> {
        let Phase::Reading(reading) = &mut self.phase else { return None };
        let Reading { request, upload, limit } = &mut **reading;
        let mut read = Read::default();
        if !is_whole {
            match upload.verdict(&request.head, router, router.held.bytes(), *limit) {
                hold::Verdict::Wait => return None,
                hold::Verdict::PickEarly => read.is_early = true,
                hold::Verdict::CutShort(why) => request.cut_short = Some(why),
            }
        }
        request.is_whole = is_whole;
        let scanner = upload.scanner();
        if request.head.api == Some(Api::Responses) {
            request.is_repeatable = scanner.is_some_and(|scanner| !scanner.has_side_effects());
        }
        let (model, span) =
            (scanner.and_then(|it| it.model()), scanner.and_then(|it| it.model_span()));
        read.rename = Rename::of(&request.head, model, span, router);
        self.stop_reading(router, now);
        Some(read)
    }

    /// Picks from what has been read, for a host that will show no more of the body.
    pub fn stop_reading(&mut self, router: &mut Router, now: Millis) {
        match mem::replace(&mut self.phase, Phase::Waiting) {
            Phase::Reading(reading) => {
                let Reading { mut request, upload, .. } = *reading;
                request.facts = upload.finish(&mut request.head);
                router.enqueue(request, now);
            }
            other => self.phase = other,
        }
    }

    /// The router has decided.
    pub fn dispatched(&mut self, dispatch: Dispatch, router: &mut Router, now: Millis) -> Action {
        let Dispatch { request, flight, refusal } = dispatch;
        let plan = if refusal.is_none() { plan_retries(&request, &flight, router) } else { None };
        let Request { head, held, .. } = *request;
        let shape = head.error_shape;
        self.phase = Phase::Sent(Sent::new(flight, head, plan));
        let Some(refusal) = refusal else { return Action::Forward(held) };
        let mut answer = Answer::refusing(&refusal, shape);
        let response = Response { from_host: true, ..Response::new(None, refusal.status) };
        self.responded(&response, router, now);
        self.response_headers(router, |name, value| answer.headers.push((name, value.to_owned())));
        Action::Answer(answer)
    }

    fn flight(&self) -> Option<&Flight> {
        match &self.phase {
            Phase::Sent(sent) => Some(&sent.flight),
            _ => None,
        }
    }

    /// Where it is to go, once it has been dispatched and if it has a pool.
    pub fn route(&self) -> Option<&Route> {
        self.flight()?.route()
    }

    /// What was decided, once it has been dispatched.
    pub fn decision(&self) -> Option<&Decision> {
        self.flight().map(Flight::decision)
    }

    /// What the host may do if the request fails before its first token.
    pub fn retry_plan(&self) -> Option<&RetryPlan> {
        match &self.phase {
            Phase::Sent(sent) => sent.retry_plan.as_ref(),
            _ => None,
        }
    }

    /// Whether the request is believed to be on `endpoint`, at its first try. If not, the host should
    /// say what it knows of other tries.
    pub fn expects(&self, endpoint: Option<&str>) -> bool {
        self.flight().is_some_and(|it| it.record.attempts.is_empty() && it.endpoint() == endpoint)
    }

    /// Whether its replica has been found stalled since the request was sent there.
    pub fn is_stalled(&self, router: &Router, now: Millis) -> bool {
        self.flight().is_some_and(|flight| flight.is_on_stalled_replica(router, now))
    }

    /// Takes in the tries that have failed. Those that it knows of already are skipped.
    pub fn tried(&mut self, plan: &RetryPlan, router: &mut Router, now: Millis) {
        let Phase::Sent(sent) = &mut self.phase else { return };
        for failure in plan.failures.iter().skip(sent.failed_tries) {
            sent.failed_tries += 1;
            sent.flight.on_failed_try(router, failure, now);
            if matches!(failure.outcome, Outcome::Busy | Outcome::Refused | Outcome::Rejected) {
                router.retry_budget.spend();
            }
        }
        sent.is_spent = plan.is_spent;
    }

    /// The response's headers arrived.
    pub fn responded(&mut self, response: &Response<'_>, router: &mut Router, now: Millis) {
        const SWITCHING_PROTOCOLS: u16 = 101;
        if let Phase::Sent(sent) = &mut self.phase {
            let endpoint = response.endpoint.filter(|_| !sent.is_spent);
            sent.flight.on_response(router, &Response { endpoint, ..*response }, now);
            if response.status == SWITCHING_PROTOCOLS {
                sent.flight.on_first_token(router, now);
            }
        }
    }

    /// Gives `set` each header to add to the response.
    pub fn response_headers(&self, router: &Router, set: impl FnMut(&'static str, &str)) {
        if let Some(flight) = self.flight()
            && router.fleet().settings.response_headers
        {
            flight.response_headers(set);
        }
    }

    /// More of the reply passed. This runs for every token, so it needs no router: the host passes
    /// the rare events to [`Exchange::on_reply`].
    pub fn read_reply(&mut self, chunk: &[u8]) -> SmallVec<[ReplyEvent; 2]> {
        let mut events = SmallVec::new();
        let Phase::Sent(sent) = &mut self.phase else { return events };
        // A WebSocket's frames are no reply that we can read.
        if sent.head.upgrades {
            return events;
        }
        sent.has_body |= !chunk.is_empty();
        sent.reader.feed(chunk);
        if !sent.has_first_token && sent.reader.has_output() {
            sent.has_first_token = true;
            events.push(ReplyEvent::FirstToken);
        }
        if !sent.has_error
            && let Some(status) = sent.reader.error()
        {
            sent.has_error = true;
            events.push(ReplyEvent::Error(status));
        }
        if !sent.is_stored
            && let Some(id) = sent.reader.response_id()
        {
            sent.is_stored = true;
            events.push(ReplyEvent::Stored(id));
        }
        events
    }

    /// Acts on what the reply has shown. Says whether peers need to hear of it at once: a reply that
    /// is not streamed is about to end, and one write can then carry both changes.
    pub fn on_reply(&mut self, event: ReplyEvent, router: &mut Router, now: Millis) -> bool {
        let Phase::Sent(sent) = &mut self.phase else { return false };
        match event {
            ReplyEvent::FirstToken => sent.flight.on_first_token(router, now),
            // The body of an error says no more than its status.
            ReplyEvent::Error(_) if sent.flight.record.status >= Some(400) => {}
            ReplyEvent::Error(status) => sent.flight.error = Some(status),
            ReplyEvent::Stored(id) => sent.flight.on_stored(router, id, now),
            ReplyEvent::Usage(usage) => sent.usage = Some(usage),
        }
        event != ReplyEvent::FirstToken || sent.flight.is_streamed()
    }

    /// Whether it has had a response, or never will.
    pub fn has_response(&self) -> bool {
        self.flight().is_none_or(|flight| flight.record.status.is_some())
    }

    /// The request is over, in whatever phase. Gives its record, if it had been read; later calls do
    /// nothing. `unix_ms` is `now` by the wall clock.
    pub fn end(
        &mut self,
        end: End,
        router: &mut Router,
        now: Millis,
        unix_ms: u64,
    ) -> Option<DecisionRecord> {
        let sent = match mem::replace(&mut self.phase, Phase::Ended) {
            Phase::Sent(sent) => sent,
            Phase::Waiting => {
                let request = router.withdraw(self.id)?;
                let mut pick = request.pick(router, None, now);
                pick.withdraw();
                pick.refusal = None;
                let origin = request.origin(&pick, now);
                Sent::new(Flight::plan(router, pick, origin, now).0, request.head, None)
            }
            Phase::Reading(_) | Phase::Ended => return None,
        };
        let Sent { mut flight, head, reader, usage, has_body, has_first_token, .. } = *sent;
        let end = match end {
            // Nothing was lost if the connection broke after the last event.
            End::Cut if reader.has_ended() => End::Complete,
            End::Complete if has_body && !has_first_token && !reader.has_ended() => End::Cut,
            end => end,
        };
        let reported = usage.and_then(|usage| usage.output_tokens);
        flight.record.evidence.output_tokens =
            reported.unwrap_or_else(|| reader.estimated_output_tokens());
        let record = flight.land(router, end, usage.unwrap_or_else(|| reader.usage()), now);
        Some(DecisionRecord {
            at_unix_ms: unix_ms.saturating_sub(record.duration_ms),
            request_id: head.request_id,
            session_id: head.session_id,
            reply_id: reader.reply_id().map(str::to_owned),
            ..record
        })
    }
}

fn plan_retries(request: &Request, flight: &Flight, router: &mut Router) -> Option<RetryPlan> {
    let placement = flight.placement.as_ref().filter(|_| request.host_retries(router))?;
    let (route, settings) = (&placement.route, &router.fleet().settings);
    let timeout_ms = if placement.streaming { settings.first_token_timeout_ms } else { None };
    let replicas = || route.pool.members.iter().filter(|it| it.takes_requests()).count();
    let searches = placement.lost_response.is_some();
    let others = match route.destinations().len() {
        _ if !settings.retry => 0,
        _ if searches => replicas().saturating_sub(1).min(LONGEST_SEARCH),
        // Envoy balances, and avoids the replicas that it has tried.
        0 => replicas().min(DESTINATIONS).saturating_sub(1),
        listed => listed - 1,
    };
    let retries = if router.retry_budget.admit() { others as u8 } else { 0 };
    (others > 0 || timeout_ms.is_some()).then(|| RetryPlan {
        writer: router.writer(),
        id: request.id,
        api: request.head.api,
        shape: request.head.error_shape,
        names_model: placement.subjects.name != 0,
        searches,
        retries,
        may_repeat: others > 0 && request.is_repeatable,
        timeout_ms,
        ..RetryPlan::default()
    })
}
