//! Takes an inference request of any API through a rank, and answers it.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use serde_json::Value;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use warmroute_core::headers::RANK;
use warmroute_core::request::Api;
use xxhash_rust::xxh3::xxh3_64;

use super::events::Source;
use super::faults::Hold;
use super::handle::{Received, body_hash};
use super::prompt::{TOKEN_BYTES, render};
use super::reply::Reply;
use super::scheduler::Ticket;
use super::server::{InFlight, Process, error};
use super::{BODY_HASH, HOLD, SERVED_BY, lock, unix_seconds};
use crate::engine::{Job, chain_blocks};

const DEFAULT_OUTPUT_TOKENS: u64 = 16;
/// How many Responses API ids can be continued.
const STORED_RESPONSES: usize = 10_000;
/// How many label sets of the LoRA metric are kept.
const ADAPTER_SETS: usize = 64;

/// What a path asks for.
pub(super) struct Target {
    pub(super) api: Api,
    /// Triton's model, and whether the path is the streaming one.
    in_path: Option<(String, bool)>,
}

pub(super) fn target(head: &Parts) -> Option<Target> {
    let api = match head.uri.path() {
        _ if head.method != Method::POST => return None,
        "/v1/chat/completions" => Api::Chat,
        "/v1/completions" => Api::Completions,
        "/v1/responses" => Api::Responses,
        "/v1/messages" => Api::Messages,
        "/v1/embeddings" => Api::Embeddings,
        path => {
            let (model, rest) = path.strip_prefix("/v2/models/")?.split_once('/')?;
            let stream = match rest.rsplit('/').next()? {
                "generate" => false,
                "generate_stream" => true,
                _ => return None,
            };
            return Some(Target { api: Api::Generate, in_path: Some((model.to_owned(), stream)) });
        }
    };
    Some(Target { api, in_path: None })
}

/// What the front end of an engine remembers between requests.
#[derive(Default)]
pub(super) struct Memory {
    requests: u64,
    responses: VecDeque<String>,
    /// The requests in flight on each adapter.
    adapters: BTreeMap<String, u32>,
    /// Each set of running adapters so far, comma-joined, with when it last was the set.
    pub(super) adapter_sets: BTreeMap<String, f64>,
}

impl Memory {
    fn count_adapter(&mut self, name: &str, change: i32) {
        let count = self.adapters.entry(name.to_owned()).or_default();
        *count = count.saturating_add_signed(change);
        self.adapters.retain(|_, count| *count > 0);
        if self.adapter_sets.len() == ADAPTER_SETS {
            self.adapter_sets.clear();
        }
        let set = self.adapters.keys().cloned().collect::<Vec<_>>().join(",");
        self.adapter_sets.insert(set, unix_seconds());
    }
}

pub(super) async fn answer(
    process: Arc<Process>,
    to: Target,
    head: Parts,
    body: Bytes,
) -> Response {
    let hash = body_hash(&body);
    let releases = process.host.releases.subscribe();
    lock(&process.host.log).receive(Received {
        path: head.uri.path().to_owned(),
        // The copy lets go of the connection's read buffer, which the original shares.
        headers: head.headers.iter().filter_map(detached).collect(),
        body_len: body.len(),
        body_hash: hash,
    });
    let failure = process.host.faults.borrow().fail_with;
    let script = lock(&process.host.script).take();
    let mut response = if let Some(status) = failure {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        error(status, "an injected fault")
    } else if let Some(pieces) = script {
        event_stream(Body::from_stream(ReceiverStream::new(pieces).map(Ok::<_, Infallible>)))
    } else {
        match Generation::begin(&process, to, &head, &body, releases) {
            Ok(generation) => generation.respond().await,
            Err((status, why)) => error(status, &why),
        }
    };
    if let Ok(addr) = HeaderValue::try_from(process.host.port.addr().to_string()) {
        response.headers_mut().insert(SERVED_BY, addr);
    }
    response.headers_mut().insert(BODY_HASH, hash.into());
    response
}

fn detached(
    (name, value): (&http::HeaderName, &HeaderValue),
) -> Option<(http::HeaderName, HeaderValue)> {
    Some((name.clone(), HeaderValue::from_bytes(value.as_bytes()).ok()?))
}

fn event_stream(body: Body) -> Response {
    ([(CONTENT_TYPE, "text/event-stream; charset=utf-8")], body).into_response()
}

type Refusal = (StatusCode, String);

/// A request that the engine has accepted.
struct Generation {
    process: Arc<Process>,
    ticket: Ticket,
    reply: Reply,
    stream: bool,
    sent: u32,
    adapter: Option<String>,
    hold: Option<Hold>,
    releases: watch::Receiver<()>,
    _in_flight: InFlight,
}

impl Generation {
    fn begin(
        process: &Arc<Process>,
        to: Target,
        head: &Parts,
        body: &[u8],
        releases: watch::Receiver<()>,
    ) -> Result<Self, Refusal> {
        let (spec, dialect) = (process.spec(), process.host.dialect);
        let request = serde_json::from_slice::<Value>(body).ok().filter(Value::is_object);
        let request = request.ok_or_else(|| bad_request("the body is not a JSON object"))?;
        let named = to.in_path.as_ref().map(|(model, _)| model.as_str());
        let model = named.or(request["model"].as_str()).unwrap_or(&spec.model);
        let adapter = spec.adapters.iter().find(|adapter| *adapter == model).cloned();
        if dialect.checks_model && model != spec.model && adapter.is_none() {
            return Err((StatusCode::NOT_FOUND, format!("The model `{model}` does not exist.")));
        }
        if let Some(id) = request["previous_response_id"].as_str()
            && !lock(&process.memory).responses.iter().any(|stored| stored == id)
        {
            return Err((StatusCode::NOT_FOUND, format!("Response with id '{id}' not found.")));
        }
        let text = render(&request);
        let prompt_tokens = text.len().div_ceil(TOKEN_BYTES).max(1) as u64;
        let output_tokens = if to.api == Api::Embeddings { 1 } else { output_limit(&request) };
        let room = spec.kv_blocks() * u64::from(spec.costs.block_tokens);
        let room = room.min(spec.context_length.into());
        if prompt_tokens.saturating_add(output_tokens) > room {
            return Err(bad_request(&format!(
                "This model's maximum context length is {room} tokens."
            )));
        }
        let rank = choose_rank(process, head)?;

        let salt = request["cache_salt"].as_str().filter(|_| dialect.isolates_salt);
        let seed = xxh3_64(format!("{adapter:?} {salt:?}").as_bytes());
        let mut memory = lock(&process.memory);
        memory.requests += 1;
        let job = Job {
            id: memory.requests,
            blocks: chain_blocks(seed, &text, spec.costs.block_tokens as usize * TOKEN_BYTES),
            prompt_tokens: prompt_tokens as u32,
            output_tokens: output_tokens as u32,
        };
        let reply = Reply::new(process, to.api, model, &request, &job);
        if to.api == Api::Responses {
            if memory.responses.len() == STORED_RESPONSES {
                memory.responses.pop_front();
            }
            memory.responses.push_back(reply.id.clone());
        }
        if let Some(adapter) = &adapter {
            memory.count_adapter(adapter, 1);
        }
        let salt = salt.map(str::to_owned);
        let source = Source { text, adapter: adapter.clone(), salt };
        Ok(Self {
            process: process.clone(),
            ticket: process.ranks[rank].submit(job, source),
            reply,
            stream: to.in_path.map_or(request["stream"] == true, |(_, stream)| stream),
            sent: 0,
            adapter,
            hold: head.headers.get(HOLD).and_then(|value| Hold::parse(value.as_bytes())),
            releases,
            _in_flight: process.enter(),
        })
    }

    async fn respond(mut self) -> Response {
        self.pause_at(Hold::Headers).await;
        if !self.stream {
            self.pause_at(Hold::Prefill).await;
            self.pause_at(Hold::Decode).await;
            return match self.ticket.reach(self.reply.output_tokens).await {
                Some(done) => Json(self.reply.whole(done.cached_tokens)).into_response(),
                None => error(StatusCode::INTERNAL_SERVER_ERROR, "the engine dropped the request"),
            };
        }
        if !self.process.host.dialect.early_headers {
            self.ticket.reach(1).await;
        }
        event_stream(Body::from_stream(futures::stream::unfold(self, |mut this| async move {
            let chunk = this.next_chunk().await?;
            Some((Ok::<_, Infallible>(chunk), this))
        })))
    }

    /// The events of every token generated since the last write.
    async fn next_chunk(&mut self) -> Option<String> {
        if self.sent == self.reply.output_tokens {
            return None;
        }
        self.pause_at(if self.sent == 0 { Hold::Prefill } else { Hold::Decode }).await;
        let progress = self.ticket.reach(self.sent + 1).await?;
        let upto = if self.hold == Some(Hold::Decode) { 1 } else { progress.generated };
        let chunk = self.reply.events(self.sent..upto, progress.cached_tokens);
        self.sent = upto;
        Some(chunk)
    }

    async fn pause_at(&mut self, point: Hold) {
        if self.hold.take_if(|hold| *hold == point).is_some() {
            // The engine finishes first, so that the request is never counted twice.
            self.ticket.reach(self.reply.output_tokens).await;
            self.ticket.set_held(true);
            let _ = self.releases.changed().await;
            self.ticket.set_held(false);
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if let Some(adapter) = &self.adapter {
            lock(&self.process.memory).count_adapter(adapter, -1);
        }
    }
}

fn bad_request(why: &str) -> Refusal {
    (StatusCode::BAD_REQUEST, why.to_owned())
}

fn output_limit(request: &Value) -> u64 {
    let keys =
        ["max_completion_tokens", "max_tokens", "max_output_tokens", "sampling_param_max_tokens"];
    let limit = keys.iter().find_map(|key| request[key].as_u64());
    limit.or(request["parameters"]["max_tokens"].as_u64()).unwrap_or(DEFAULT_OUTPUT_TOKENS).max(1)
}

/// The rank that the request names, or else the least busy.
fn choose_rank(process: &Process, head: &Parts) -> Result<usize, Refusal> {
    let ranks = process.ranks.len();
    if let Some(named) = head.headers.get(RANK).filter(|_| process.host.dialect.takes_rank) {
        let rank = named.to_str().ok().and_then(|rank| rank.parse().ok());
        return rank.filter(|rank| *rank < ranks).ok_or_else(|| bad_request("no such rank"));
    }
    let first = lock(&process.memory).requests as usize;
    let load = |rank: &usize| {
        let stats = process.ranks[*rank].current();
        stats.waiting + stats.running
    };
    Ok((first..first + ranks).map(|rank| rank % ranks).min_by_key(load).unwrap_or(0))
}
