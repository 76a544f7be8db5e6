//! One request, from its headers to its record. The host tells an [`Exchange`] what happened, and
//! carries out the [`Action`]s that it gets back.
//!
//! ```text
//! reading ─▶ waiting ─▶ sent ─▶ ended
//! ```
//!
//! Every routed request waits in its router, if only for an instant, so that a timer can reach it.
//! After any event the host calls [`Router::dispatch`] until that yields nothing, hands each
//! [`Dispatch`] to its exchange, and shares [`Router::updates`] with its peers. However a request
//! ends, the host calls [`Exchange::end`].

pub mod flight;
mod held;
mod request;
pub(crate) mod waiting;

use std::mem;

use smallvec::SmallVec;

use self::flight::Flight;
pub use self::held::HeldBytes;
pub(crate) use self::held::HeldTotal;
use self::request::Request;
pub use self::request::{Arrival, Body, Fallback, Subset};
pub use self::waiting::{Dispatch, Offer};
use crate::Millis;
use crate::decision::{Decision, DecisionRecord};
use crate::head::Head;
use crate::hold::{Upload, Verdict};
use crate::pick::Pick;
use crate::refusal::Refusal;
use crate::request::Usage;
use crate::router::Router;
pub use crate::routing::route::Route;
use crate::usage::UsageReader;

/// What the host is to do with a request that has stopped waiting.
#[derive(Debug)]
pub enum Action {
    /// Send it on, with the headers of [`Exchange::route`] if it has one. Its body counts as held
    /// until the value is dropped.
    Forward(HeldBytes),
    /// Answer it, and end it. A host that cannot answer may forward it instead.
    Answer(Answer),
}

/// A JSON reply in place of a replica's.
#[derive(Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The HTTP status.
    pub status: u16,
    /// A word for the host's access log.
    pub code: &'static str,
    /// The headers, but for the content type.
    pub headers: Vec<(&'static str, String)>,
    /// The JSON.
    pub body: String,
}

impl Answer {
    /// The answer to `GET /v1/models`, unless the host's own routes would know better.
    pub fn models(router: &Router, fallback: Fallback) -> Option<Self> {
        let fleet = router.fleet();
        if fallback == Fallback::HostRoutes && fleet.pools.is_empty() {
            return None;
        }
        let body = fleet.models_json();
        Some(Self { status: 200, code: "warmroute_models", headers: Vec::new(), body })
    }
}

/// Something that a reply has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyEvent {
    /// Prefill is over.
    FirstToken,
    /// The reply is stored under this [`id_hash`](crate::request::id_hash), and later requests may
    /// continue it.
    Stored(u64),
    /// Its token counts, from a host that reads replies itself.
    Usage(Usage),
}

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
    reader: UsageReader,
    /// Outranks what the reader finds.
    usage: Option<Usage>,
    has_first_token: bool,
    is_stored: bool,
}

impl Sent {
    fn new(flight: Flight, head: Head) -> Box<Self> {
        let reader = UsageReader::new(head.api);
        Box::new(Self {
            flight,
            head,
            reader,
            usage: None,
            has_first_token: false,
            is_stored: false,
        })
    }
}

impl Exchange {
    /// A request's headers arrived.
    pub fn open(arrival: Arrival, body: Body, router: &mut Router) -> Self {
        let id = arrival.id;
        let mut request = Box::new(Request::new(arrival, router));
        let upload = Upload::begin(&request.head, router);
        match (body, upload) {
            (Body::Coming { limit }, Some(upload)) => {
                let reading = Box::new(Reading { request, upload, limit });
                return Self { id, phase: Phase::Reading(reading) };
            }
            (Body::Scanned(facts), _) => request.facts = facts,
            (Body::Withheld(why), Some(_)) => request.cut_short = Some(why),
            _ => {}
        }
        router.enqueue(request);
        Self { id, phase: Phase::Waiting }
    }

    /// A request that its host picked for by itself, and has sent.
    pub fn sent(pick: Pick, router: &mut Router, now: Millis) -> Self {
        let flight = Flight::launch(router, pick, now);
        Self { id: 0, phase: Phase::Sent(Sent::new(flight, Head::default())) }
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

    /// The body has been read as far as it has come. Says whether the pick is now to be made early,
    /// since the rest cannot change the pool.
    pub fn body_arrived(&mut self, is_whole: bool, router: &mut Router) -> bool {
        let Phase::Reading(reading) = &mut self.phase else { return false };
        let Reading { request, upload, limit } = &mut **reading;
        let mut is_early = false;
        if !is_whole {
            match upload.verdict(&request.head, router, router.held.bytes(), *limit) {
                Verdict::Wait => return false,
                Verdict::PickEarly => is_early = true,
                Verdict::CutShort(why) => request.cut_short = Some(why),
            }
        }
        if let Phase::Reading(reading) = mem::replace(&mut self.phase, Phase::Waiting) {
            let Reading { mut request, upload, .. } = *reading;
            request.facts = upload.finish(&mut request.head);
            router.enqueue(request);
        }
        is_early
    }

    /// The router has decided.
    pub fn dispatched(&mut self, dispatch: Dispatch, router: &mut Router, now: Millis) -> Action {
        let Dispatch { request, flight, refusal } = dispatch;
        let Request { head, held, .. } = *request;
        self.phase = Phase::Sent(Sent::new(flight, head));
        match refusal {
            Some(refusal) => Action::Answer(self.refuse(&refusal, router, now)),
            None => Action::Forward(held),
        }
    }

    fn refuse(&mut self, refusal: &Refusal, router: &mut Router, now: Millis) -> Answer {
        let mut headers =
            Vec::from_iter(refusal.retry_after().map(|wait| ("retry-after", wait.to_owned())));
        self.responded(None, refusal.status, router, now);
        self.response_headers(router, |name, value| headers.push((name, value.to_owned())));
        Answer { status: refusal.status, code: refusal.code, headers, body: refusal.body() }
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

    /// The response's headers arrived, from `endpoint` if any replica was reached.
    pub fn responded(
        &mut self,
        endpoint: Option<&str>,
        status: u16,
        router: &mut Router,
        now: Millis,
    ) {
        if let Phase::Sent(sent) = &mut self.phase {
            sent.flight.on_response(router, endpoint, status, now);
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
        sent.reader.feed(chunk);
        if !sent.has_first_token && !chunk.is_empty() {
            sent.has_first_token = true;
            events.push(ReplyEvent::FirstToken);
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
            ReplyEvent::Stored(id) => sent.flight.on_stored(router, id, now),
            ReplyEvent::Usage(usage) => sent.usage = Some(usage),
        }
        event != ReplyEvent::FirstToken || sent.flight.is_streamed()
    }

    /// The request is over, in whatever phase. Gives its record, if it was dispatched; later calls
    /// do nothing. `unix_ms` is `now` by the wall clock.
    pub fn end(
        &mut self,
        router: &mut Router,
        now: Millis,
        unix_ms: u64,
    ) -> Option<DecisionRecord> {
        let sent = match mem::replace(&mut self.phase, Phase::Ended) {
            Phase::Sent(sent) => sent,
            Phase::Waiting => {
                router.withdraw(self.id);
                return None;
            }
            Phase::Reading(_) | Phase::Ended => return None,
        };
        let Sent { flight, head, reader, usage, .. } = *sent;
        let record = flight.land(router, usage.unwrap_or_else(|| reader.usage()), now);
        Some(DecisionRecord {
            at_unix_ms: unix_ms.saturating_sub(record.duration_ms),
            request_id: head.request_id,
            session_id: head.session_id,
            ..record
        })
    }
}
