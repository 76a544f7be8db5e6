//! How each engine differs on the wire. One file describes one engine.

mod atom;
mod llama_cpp;
mod plain;
mod sglang;
mod triton;
mod trtllm;
mod vllm;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Value, json};
use warmroute_core::request::Api;

use super::events::Publisher;
use super::prompt::tokenize;
use super::scheduler::Cadence;
use super::server::{Process, error};
use super::spec::{Kind, Spec};

/// A request that is not for inference.
pub(super) struct Call<'a> {
    pub(super) process: &'a Process,
    pub(super) method: &'a str,
    pub(super) path: &'a str,
    pub(super) body: &'a [u8],
}

/// Answers a call, or gives `None` for a path that the engine does not have.
pub(super) type Routes = fn(&Call) -> Option<Response>;

pub(super) struct Dialect {
    apis: &'static [Api],
    pub(super) routes: Routes,
    /// The routes of a second port, if the engine has its metrics on one.
    pub(super) metrics_port: Option<Routes>,
    /// The paths that report load, to which telemetry faults apply.
    pub(super) load_paths: &'static [&'static str],
    /// Whether a path needs the bearer token.
    pub(super) guards: fn(&str) -> bool,
    pub(super) cadence: Cadence,
    /// Whether a stream's headers go out before its first token.
    pub(super) early_headers: fn(Api) -> bool,
    /// Whether a request for another model is refused.
    pub(super) checks_model: bool,
    /// Whether an adapter is chosen by `base:adapter` or `lora_path`, and not by its own name.
    pub(super) qualifies_adapters: bool,
    /// Whether the rank header is obeyed.
    pub(super) takes_rank: bool,
    /// Whether `cache_salt` keeps prompts apart.
    pub(super) isolates_salt: bool,
    pub(super) publisher: Option<Publisher>,
}

impl Dialect {
    pub(super) fn serves(&self, spec: &Spec, api: Api) -> bool {
        spec.apis.as_deref().unwrap_or(self.apis).contains(&api)
    }
}

const OPENAI_AND_ANTHROPIC: &[Api] =
    &[Api::Chat, Api::Completions, Api::Responses, Api::Messages, Api::Embeddings];

pub(super) fn of(kind: Kind) -> &'static Dialect {
    match kind {
        Kind::Vllm => &vllm::CURRENT,
        Kind::VllmV0 => &vllm::V0,
        Kind::Sglang => &sglang::CURRENT,
        Kind::SglangOld => &sglang::OLD,
        Kind::Atom => &atom::DIALECT,
        Kind::Trtllm => &trtllm::JSON,
        Kind::TrtllmPrometheus => &trtllm::PROMETHEUS,
        Kind::Triton | Kind::TritonLlmapi => &triton::GENERATE,
        Kind::TritonOpenai => &triton::OPENAI,
        Kind::LlamaCpp => &llama_cpp::DIALECT,
        Kind::Plain => &plain::DIALECT,
    }
}

impl Call<'_> {
    fn kind(&self) -> Kind {
        self.process.spec().kind
    }

    /// `/v1/models`: the model, with `extra` among its fields, and then the adapters.
    fn models(&self, owner: &str, extra: Value) -> Response {
        let spec = self.process.spec();
        let card = |id: &str, parent: Option<&str>| {
            json!({"id": id, "object": "model", "created": self.process.started_unix as u64,
                   "owned_by": owner, "parent": parent})
        };
        let mut base = card(&spec.model, None);
        for (key, value) in extra.as_object().into_iter().flatten() {
            base[key] = value.clone();
        }
        let adapters = self.process.adapters();
        let adapters = adapters.iter().map(|adapter| card(adapter, Some(&spec.model)));
        reply(json!({"object": "list", "data": Vec::from_iter([base].into_iter().chain(adapters))}))
    }

    /// Answers from the JSON body, if it has one of `keys`.
    fn with_json(&self, keys: &[&str], answer: impl FnOnce(&Value) -> Value) -> Response {
        match serde_json::from_slice::<Value>(self.body) {
            Ok(body) if keys.iter().any(|key| body.get(key).is_some()) => reply(answer(&body)),
            _ => error(StatusCode::BAD_REQUEST, &format!("the body needs one of {keys:?}")),
        }
    }

    fn tokens(&self, keys: &[&str]) -> Response {
        self.with_json(keys, |body| {
            let (tokens, longest) = (tokenize(body), self.process.spec().context_length);
            json!({"count": tokens.len(), "tokens": tokens, "max_model_len": longest})
        })
    }
}

fn reply(body: Value) -> Response {
    Json(body).into_response()
}
