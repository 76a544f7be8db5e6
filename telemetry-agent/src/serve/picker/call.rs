//! Translates between one ext_proc stream and the core's [`Exchange`].

use std::collections::VecDeque;

use tokio::sync::oneshot;
use tonic::{Status, Streaming};
use warmroute_core::exchange::{
    Action, Answer, Arrival, Body, Dispatch, End, Exchange, Fallback, HeldBytes, Read,
};
use warmroute_core::refusal::Refusal;
use warmroute_core::{exchange, headers};

use super::Picker;
use super::held::{HeldBody, MAX_BODY_BYTES, Progress};
use super::replies::{self, Headers, reply};
use super::request;
use super::scope::Scope;
use crate::ext_proc::processing_request::Request;
use crate::ext_proc::processing_response::Response;
use crate::ext_proc::{
    BodySendMode, HttpBody, HttpHeaders, ProcessingRequest, ProcessingResponse, TrailersResponse,
};

pub(super) struct Call {
    picker: Picker,
    id: u64,
    /// Handed to the exchange when it opens.
    scope: Scope,
    /// `None` before the request's headers, and once we have answered the client ourselves.
    exchange: Option<Exchange>,
    has_headers: bool,
    /// Where the router's decision will arrive.
    mailbox: Option<oneshot::Receiver<Dispatch>>,
    /// The whole id, which records may cut.
    request_id: String,
    id_is_ours: bool,
    request_mode: BodySendMode,
    response_mode: BodySendMode,
    body: HeldBody,
    /// The request headers to set, beside those of its route, and to remove.
    edits: Headers,
    forbidden: Vec<&'static str>,
    replies: VecDeque<ProcessingResponse>,
    /// The budget taken by a body that is now in `replies`.
    leaving: Option<HeldBytes>,
    /// Whether the gateway still sends us the request's body, and expects it back.
    is_uploading: bool,
    /// Whether the reply has begun, and goes round the picker.
    is_bypassed: bool,
}

impl Call {
    pub(super) fn new(picker: Picker, scope: Scope) -> Self {
        Self {
            id: picker.mailboxes.new_id(),
            picker,
            scope,
            exchange: None,
            has_headers: false,
            mailbox: None,
            request_id: String::new(),
            id_is_ours: false,
            request_mode: BodySendMode::FullDuplexStreamed,
            response_mode: BodySendMode::FullDuplexStreamed,
            body: HeldBody::default(),
            edits: Headers::new(),
            forbidden: Vec::new(),
            replies: VecDeque::new(),
            leaving: None,
            is_uploading: false,
            is_bypassed: false,
        }
    }

    /// The next answer. Messages are read only as fast as the answers are taken.
    pub(super) async fn next_reply(
        &mut self,
        inbound: &mut Streaming<ProcessingRequest>,
    ) -> Option<Result<ProcessingResponse, Status>> {
        loop {
            if let Some(reply) = self.replies.pop_front() {
                return Some(Ok(reply));
            }
            self.leaving = None;
            // Envoy 1.36 keeps the stream for as long as the reply, and cuts that if the agent dies.
            if self.is_bypassed && !self.is_uploading {
                return None;
            }
            let is_reading = self.exchange.as_ref().and_then(Exchange::bytes_read).is_some();
            let message = match &mut self.mailbox {
                Some(mailbox) if !is_reading => tokio::select! {
                    biased;
                    dispatch = mailbox => {
                        self.dispatched(dispatch.ok()?);
                        continue;
                    }
                    // More of a body would have to be held, so only the stream's end is watched for.
                    message = inbound.message(), if self.body.progress != Progress::Coming => message,
                },
                _ => inbound.message().await,
            };
            if let Err(status) = self.handle(message.ok()??) {
                return Some(Err(status));
            }
        }
    }

    fn handle(&mut self, mut message: ProcessingRequest) -> Result<(), Status> {
        if let Some(modes) = &message.protocol_config {
            self.request_mode = modes.request_body_mode();
            self.response_mode = modes.response_body_mode();
        }
        let Some(request) = message.request.take() else { return Ok(()) };
        self.is_uploading = match &request {
            Request::RequestHeaders(head) => {
                !head.end_of_stream && self.request_mode != BodySendMode::None
            }
            Request::RequestBody(body) => !body.end_of_stream,
            Request::RequestTrailers(_) => false,
            _ => self.is_uploading,
        };
        match (request, self.has_headers) {
            // The client has had an answer from us, and the gateway expects nothing more.
            (_, true) if self.exchange.is_none() => {}
            (Request::RequestHeaders(head), false) => self.request_headers(&head, &message),
            (Request::RequestHeaders(_), true) | (Request::RequestBody(_), false) => {
                return Err(Status::failed_precondition("request headers must come first, once"));
            }
            (Request::RequestBody(body), _) => self.request_body(body),
            (Request::RequestTrailers(_), _) if self.mailbox.is_some() => {
                self.hold(&[], Progress::Trailers);
            }
            (Request::RequestTrailers(_), _) => self.replies.push_back(replies::request_trailers()),
            (Request::ResponseHeaders(head), _) => self.response_headers(&head, &message),
            (Request::ResponseBody(body), _) => self.response_body(body),
            (Request::ResponseTrailers(_), _) => {
                self.end(End::Complete);
                let trailers = Response::ResponseTrailers(TrailersResponse::default());
                self.replies.push_back(reply(trailers));
            }
        }
        Ok(())
    }

    /// Whether the request is full duplex, and so must be sent back.
    fn echoes_request(&self) -> bool {
        self.request_mode == BodySendMode::FullDuplexStreamed
    }

    fn request_headers(&mut self, headers: &HttpHeaders, message: &ProcessingRequest) {
        self.has_headers = true;
        let mut head = request::head(headers, &self.picker.state.fleet().settings);
        if head.lists_models() {
            let answer = Answer::models(&head, &self.picker.state.router(), Fallback::BestEffort);
            return self.replies.extend(answer.map(replies::answer));
        }
        self.forbidden = head.forbidden_headers().to_vec();
        self.request_id = request::id(headers).unwrap_or_else(|| {
            self.id_is_ours = true;
            head.request_id = format!("{:032x}", fastrand::u128(..));
            head.request_id.clone()
        });
        let body = if headers.end_of_stream {
            Body::Unread
        } else if self.echoes_request() {
            self.body.progress = Progress::Coming;
            Body::Coming { limit: MAX_BODY_BYTES }
        } else {
            // In any other mode, no body comes until the headers are answered.
            Body::Withheld(body_not_sent(self.request_mode))
        };
        let mut arrival = Arrival::new(self.id, head, Fallback::BestEffort, fastrand::u64(..));
        self.scope.hint = request::subset(message);
        arrival.subset = std::mem::take(&mut self.scope).into_subset();
        self.mailbox = Some(self.picker.mailboxes.open(self.id));
        let (exchange, read) =
            self.picker.act(|router, now| Exchange::open(arrival, body, router, now));
        self.exchange = Some(exchange);
        self.edit(read);
    }

    fn edit(&mut self, read: Read) {
        if let Some(rename) = read.rename {
            self.body.replace(rename.span, &rename.bytes);
            self.edits = rename.headers;
        }
    }

    fn request_body(&mut self, body: HttpBody) {
        if self.mailbox.is_none() {
            let echoes = self.echoes_request();
            return self.replies.extend(replies::pass_on(&body, echoes, Response::RequestBody));
        }
        self.hold(&body.body, if body.end_of_stream { Progress::Whole } else { Progress::Coming });
    }

    fn hold(&mut self, chunk: &[u8], progress: Progress) {
        let Some(exchange) = &mut self.exchange else { return };
        self.body.push(chunk);
        self.body.progress = progress;
        exchange.read_body(chunk);
        let is_whole = progress != Progress::Coming;
        if let Some(read) =
            self.picker.act(|router, now| exchange.body_arrived(is_whole, router, now))
        {
            self.edit(read);
        }
    }

    fn dispatched(&mut self, dispatch: Dispatch) {
        self.mailbox = None;
        let Some(exchange) = &mut self.exchange else { return };
        match self.picker.act(|router, now| exchange.dispatched(dispatch, router, now)) {
            Action::Forward(held) => {
                let mut set = std::mem::take(&mut self.edits);
                if let Some(route) = exchange.route() {
                    route
                        .headers(self.picker.fallbacks, |name, to| set.push((name, to.to_owned())));
                }
                if self.id_is_ours {
                    set.push((headers::REQUEST_ID, self.request_id.clone()));
                }
                self.replies.push_back(replies::route(set, &self.forbidden));
                self.replies.extend(std::mem::take(&mut self.body).into_replies());
                self.leaving = Some(held);
            }
            Action::Answer(mut answer) => {
                self.name_request(&mut answer.headers);
                self.replies.push_back(replies::answer(answer));
                self.end(End::Complete);
                self.exchange = None;
            }
        }
    }

    fn name_request(&self, set: &mut Headers) {
        if self.picker.state.fleet().settings.response_headers {
            set.push((headers::REQUEST_ID, self.request_id.clone()));
        }
    }

    fn response_headers(&mut self, head: &HttpHeaders, message: &ProcessingRequest) {
        let (status, served) =
            (request::status(head).unwrap_or_default(), request::served(message));
        let mut set = Headers::new();
        if let Some(exchange) = &mut self.exchange {
            self.picker.act(|router, now| {
                let mut response = exchange::Response::new(served.as_deref(), status);
                // Only a gateway that was given runners-up can have tried one.
                response.was_retried = self.picker.fallbacks > 0;
                exchange.responded(&response, router, now);
                exchange.response_headers(router, |name, value| set.push((name, value.to_owned())));
            });
            self.name_request(&mut set);
        }
        self.replies.push_back(replies::response_headers(set));
        // A reply that goes round the picker is judged by its status. Left open, it would look
        // abandoned, and its prompt would be forgotten.
        self.is_bypassed = self.response_mode == BodySendMode::None;
        if head.end_of_stream || self.is_bypassed {
            self.end(End::Complete);
        }
    }

    fn response_body(&mut self, body: HttpBody) {
        if let Some(exchange) = &mut self.exchange {
            for event in exchange.read_reply(&body.body) {
                self.picker.act(|router, now| exchange.on_reply(event, router, now));
            }
        }
        if body.end_of_stream {
            self.end(End::Complete);
        }
        let echoes = self.response_mode == BodySendMode::FullDuplexStreamed;
        self.replies.extend(replies::pass_on(&body, echoes, Response::ResponseBody));
    }

    fn end(&mut self, end: End) {
        let Some(exchange) = &mut self.exchange else { return };
        let record = self.picker.act(|router, now| {
            // Decisions are posted under this same lock, so none can come after this look.
            self.picker.mailboxes.close(self.id);
            if let Some(Ok(dispatch)) = self.mailbox.take().map(|mut it| it.try_recv()) {
                exchange.dispatched(dispatch, router, now);
            }
            exchange.end(end, router, now, crate::unix_ms())
        });
        if let Some(record) = record {
            self.picker.state.record(&self.picker.name, record);
        }
    }
}

impl Drop for Call {
    /// However the stream ends, its request is released. A gateway closes it alike whether the client
    /// left or the replica did.
    fn drop(&mut self) {
        self.end(End::Unknown);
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
