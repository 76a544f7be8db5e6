//! One request and its response, as ext_proc messages in and answers out.

use std::collections::VecDeque;
use std::mem;

use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    BodyResponse, HttpBody, HttpHeaders, ProcessingRequest, ProcessingResponse, TrailersResponse,
};
use tonic::Status;
use warmroute_core::decision::{DecisionRecord, Reason};
use warmroute_core::flight::Flight;
use warmroute_core::head::{Head, Kind};
use warmroute_core::hold::{Upload, Verdict};
use warmroute_core::pick::{Pick, Query};
use warmroute_core::refusal::Refusal;
use warmroute_core::request::RequestFacts;
use warmroute_core::router::Router;
use warmroute_core::usage::UsageReader;
use warmroute_core::{Millis, headers};

use super::Picker;
use super::held::{CHUNK_BYTES, Held, MAX_BODY_BYTES, Share};
use super::replies::{self, Headers, reply};
use super::request::{self, Subset};

pub(super) struct Exchange {
    picker: Picker,
    head: Head,
    /// The client's own id, which records may cut. Without one, `head` has an id made here.
    client_id: Option<String>,
    subset: Option<Subset>,
    phase: Phase,
    request_mode: BodySendMode,
    /// Whether the response is full duplex, and so must be sent back.
    echoes_response: bool,
    replies: VecDeque<ProcessingResponse>,
    /// The budget taken by a body that is now in `replies`.
    share: Option<Share>,
}

enum Phase {
    New,
    /// The headers' answer waits for the body.
    Holding(Box<Upload>, Held),
    Routed(Box<Routed>),
    /// The response has ended.
    Finished,
    /// The client has had an answer from us, and the gateway expects nothing more.
    Answered,
}

struct Routed {
    flight: Flight,
    usage: UsageReader,
    at_unix_ms: u64,
    awaits_first_token: bool,
}

impl Exchange {
    pub(super) fn new(picker: Picker) -> Self {
        Self {
            picker,
            head: Head::default(),
            client_id: None,
            subset: None,
            phase: Phase::New,
            request_mode: BodySendMode::FullDuplexStreamed,
            echoes_response: true,
            replies: VecDeque::new(),
            share: None,
        }
    }

    pub(super) fn next_reply(&mut self) -> Option<ProcessingResponse> {
        if self.replies.is_empty() {
            self.share = None;
        }
        self.replies.pop_front()
    }

    pub(super) fn handle(&mut self, mut message: ProcessingRequest) -> Result<(), Status> {
        if let Some(modes) = &message.protocol_config {
            self.request_mode = modes.request_body_mode();
            self.echoes_response = modes.response_body_mode() == BodySendMode::FullDuplexStreamed;
        }
        let Some(request) = message.request.take() else { return Ok(()) };
        match (request, &self.phase) {
            (_, Phase::Answered) => {}
            (Request::RequestHeaders(head), Phase::New) => self.request_headers(&head, &message),
            (Request::RequestHeaders(_), _) | (Request::RequestBody(_), Phase::New) => {
                return Err(Status::failed_precondition("request headers must come first, once"));
            }
            (Request::RequestBody(body), _) => self.request_body(body),
            (Request::RequestTrailers(_), _) => {
                self.release_body(false, None);
                if !matches!(self.phase, Phase::Answered) {
                    self.replies
                        .push_back(reply(Response::RequestTrailers(TrailersResponse::default())));
                }
            }
            (Request::ResponseHeaders(head), _) => self.response_headers(&head, &message),
            (Request::ResponseBody(body), _) => self.response_body(body),
            (Request::ResponseTrailers(_), _) => {
                self.finish();
                self.replies
                    .push_back(reply(Response::ResponseTrailers(TrailersResponse::default())));
            }
        }
        Ok(())
    }

    /// Whether the request is full duplex, and so must be sent back.
    fn echoes_request(&self) -> bool {
        self.request_mode == BodySendMode::FullDuplexStreamed
    }

    fn request_headers(&mut self, head: &HttpHeaders, message: &ProcessingRequest) {
        let fleet = self.picker.state.fleet();
        self.head = match request::kind(head, &fleet.settings) {
            Kind::Inference(head) => head,
            Kind::Other => Head::default(),
            Kind::ListModels => {
                self.replies.push_back(replies::answer(200, fleet.models_json(), Headers::new()));
                self.phase = Phase::Answered;
                return;
            }
        };
        self.subset = request::subset(message);
        self.client_id = request::id(head);
        if self.client_id.is_none() {
            self.head.request_id = format!("{:032x}", fastrand::u128(..));
        }
        if head.end_of_stream {
            return self.route(RequestFacts::default(), None);
        }
        let upload = Upload::begin(&self.head, &self.picker.state.router());
        match upload {
            Some(upload) if self.echoes_request() => {
                self.phase = Phase::Holding(Box::new(upload), Held::new(&self.picker.all_held));
            }
            // In any other mode, no body comes until the headers are answered.
            Some(_) => self.route(RequestFacts::default(), Some(body_not_sent(self.request_mode))),
            None => self.route(RequestFacts::default(), None),
        }
    }

    fn request_body(&mut self, body: HttpBody) {
        let Phase::Holding(upload, held) = &mut self.phase else {
            return self.pass_on(body, self.echoes_request(), Response::RequestBody);
        };
        upload.grow(body.body.len(), |scanner| {
            scanner.feed(&body.body);
            true
        });
        let all_held = held.push(&body.body);
        if body.end_of_stream {
            return self.release_body(true, None);
        }
        let verdict =
            upload.verdict(&self.head, &self.picker.state.router(), all_held, MAX_BODY_BYTES);
        match verdict {
            Verdict::Wait => {}
            Verdict::PickEarly => self.release_body(false, None),
            Verdict::CutShort(refusal) => self.release_body(false, Some(refusal)),
        }
    }

    /// Picks from as much of the body as has come, and sends that back.
    fn release_body(&mut self, end_of_stream: bool, cut_short: Option<Refusal>) {
        let (upload, held) = match mem::replace(&mut self.phase, Phase::New) {
            Phase::Holding(upload, held) => (upload, held),
            other => return self.phase = other,
        };
        let facts = upload.finish(&mut self.head);
        self.route(facts, cut_short);
        if matches!(self.phase, Phase::Routed(_)) {
            self.share = Some(held.share);
            self.echo(held.chunks, end_of_stream, Response::RequestBody);
        }
    }

    /// `cut_short` says why the body was not read to its end, for a refusal that would blame it.
    fn route(&mut self, mut facts: RequestFacts, cut_short: Option<Refusal>) {
        self.head.complete(&mut facts);
        let (refusal, steering, flight) = self.picker.state.act(|router, now, out| {
            let mut pick = self.pick(router, &facts, now);
            let refusal = match pick.refusal.take() {
                Some(refusal) if refusal.status == 400 => cut_short.or(Some(refusal)),
                None if pick.destinations().is_empty() && !pick.decision.shadow => {
                    Some(no_replica())
                }
                refusal => refusal,
            };
            (refusal, self.steering(&pick), Flight::begin(router, pick, now, out))
        });
        let usage = UsageReader::new(self.head.api);
        let routed =
            Routed { flight, usage, at_unix_ms: crate::unix_ms(), awaits_first_token: true };
        self.phase = Phase::Routed(Box::new(routed));
        match refusal {
            Some(refusal) => self.refuse(&refusal),
            None => self.replies.push_back(replies::route(steering)),
        }
    }

    /// The gateway has no balancer to fall back on, so there is a pick whenever there can be one.
    fn pick(&self, router: &Router, facts: &RequestFacts, now: Millis) -> Pick {
        let allows =
            |endpoint: &str| self.subset.as_ref().is_none_or(|subset| subset.allows(endpoint));
        let query = Query {
            subset: Some(&allows),
            must_pick: true,
            ..self.head.query(facts, fastrand::u64(..))
        };
        let pick = router.pick(&query, now);
        if pick.decision.reason != Reason::NoBackendCandidates {
            return pick;
        }
        // If the prompt is too long or the API unknown, a replica's own error says so best.
        let bare = RequestFacts {
            model: facts.model.clone(),
            previous_response: facts.previous_response,
            ..RequestFacts::default()
        };
        let mut any = router.pick(&Query { facts: &bare, api: None, ..query }, now);
        any.decision.reason = pick.decision.reason;
        any.decision.excluded = pick.decision.excluded;
        any
    }

    fn steering(&self, pick: &Pick) -> Headers {
        let mut destinations = pick.destinations();
        destinations.truncate(self.picker.fallbacks.saturating_add(1));
        let values = [
            (headers::DESTINATION, (!destinations.is_empty()).then(|| destinations.join(","))),
            (headers::POOL, pick.pool().map(String::from)),
            (headers::RANK, pick.rank().map(|rank| rank.to_string())),
            (headers::PREFILLER, pick.prefiller().map(String::from)),
            (headers::REQUEST_ID, self.client_id.is_none().then(|| self.head.request_id.clone())),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    fn refuse(&mut self, refusal: &Refusal) {
        let mut set = self.responded(None, refusal.status);
        set.extend(refusal.retry_after().map(|seconds| ("retry-after", seconds.to_owned())));
        self.replies.push_back(replies::answer(refusal.status, refusal.body(), set));
        self.finish();
        self.phase = Phase::Answered;
    }

    fn response_headers(&mut self, head: &HttpHeaders, message: &ProcessingRequest) {
        let status = request::status(head).unwrap_or_default();
        let set = self.responded(request::served(message).as_deref(), status);
        self.replies.push_back(replies::response_headers(set));
        if head.end_of_stream {
            self.finish();
        }
    }

    /// Notes who answered, and returns the headers that say why.
    fn responded(&mut self, served: Option<&str>, status: u16) -> Headers {
        let state = &self.picker.state;
        let mut set = Headers::new();
        let Phase::Routed(routed) = &mut self.phase else { return set };
        state.act(|router, now, out| routed.flight.responded(router, served, status, now, out));
        if state.fleet().settings.response_headers {
            routed.flight.response_headers(|name, value| set.push((name, value.to_owned())));
            let id = self.client_id.as_ref().unwrap_or(&self.head.request_id);
            set.push((headers::REQUEST_ID, id.clone()));
        }
        set
    }

    fn response_body(&mut self, body: HttpBody) {
        if let Phase::Routed(routed) = &mut self.phase
            && !body.body.is_empty()
        {
            let state = &self.picker.state;
            if mem::take(&mut routed.awaits_first_token) {
                state.act(|router, now, out| routed.flight.first_token(router, now, out));
            }
            let known = routed.usage.response_id();
            routed.usage.feed(&body.body);
            if let Some(id) = routed.usage.response_id().filter(|_| known.is_none()) {
                state.act(|router, now, out| routed.flight.stored(router, id, now, out));
            }
        }
        if body.end_of_stream {
            self.finish();
        }
        self.pass_on(body, self.echoes_response, Response::ResponseBody);
    }

    /// Lets a chunk through unchanged.
    fn pass_on(&mut self, body: HttpBody, echoes: bool, wrap: fn(BodyResponse) -> Response) {
        if echoes {
            self.echo(
                body.body.chunks(CHUNK_BYTES).map(Vec::from).collect(),
                body.end_of_stream,
                wrap,
            );
        } else {
            self.replies.push_back(reply(wrap(BodyResponse::default())));
        }
    }

    fn echo(
        &mut self,
        mut chunks: Vec<Vec<u8>>,
        end_of_stream: bool,
        wrap: fn(BodyResponse) -> Response,
    ) {
        let last = chunks.pop().or_else(|| end_of_stream.then(Vec::new));
        let earlier = chunks.into_iter().map(|chunk| replies::echo(chunk, false));
        let echoes = earlier.chain(last.map(|chunk| replies::echo(chunk, end_of_stream)));
        self.replies.extend(echoes.map(wrap).map(reply));
    }

    /// Releases the request and records it, if that has not been done.
    fn finish(&mut self) {
        let Phase::Routed(routed) = mem::replace(&mut self.phase, Phase::Finished) else { return };
        let Routed { flight, usage, at_unix_ms, .. } = *routed;
        let Picker { state, name, .. } = &self.picker;
        let record = state.act(|router, now, out| flight.finish(router, usage.usage(), now, out));
        let request_id = mem::take(&mut self.head.request_id);
        let session_id = self.head.session_id.take();
        state
            .decisions
            .record(name, DecisionRecord { at_unix_ms, request_id, session_id, ..record });
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.finish();
    }
}

fn body_not_sent(mode: BodySendMode) -> Refusal {
    let message = format!(
        "Several models are served here, and the picker cannot read `model` while the gateway's \
         ext_proc request body mode is {}. Set that mode to FULL_DUPLEX_STREAMED.",
        mode.as_str_name()
    );
    Refusal { status: 400, code: "missing_model", message }
}

fn no_replica() -> Refusal {
    let message = "No replica of this model can take the request.".to_owned();
    Refusal { status: 503, code: Reason::NoBackendCandidates.as_str(), message }
}
