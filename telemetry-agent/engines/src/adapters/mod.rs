//! One file per engine. Each knows its engine's routes, names and traps, and gives a [`Reading`].

pub(crate) mod atom;
pub(crate) mod llama_cpp;
mod openai;
pub(crate) mod sglang;
pub(crate) mod tensorrt_llm;
pub(crate) mod triton;
pub(crate) mod vllm;

use serde_json::Value;
use warmroute_config::EngineKind;

use crate::detect::{self, ModelList, engine_of};
use crate::error::ScrapeError;
use crate::http::{Http, Reply};
use crate::prometheus::Metrics;
use crate::reading::{Reading, distinct};
use crate::report::Identity;

/// What makes `engine` serve a model under a chosen name.
pub fn served_name_flag(engine: EngineKind) -> &'static str {
    match engine {
        EngineKind::Vllm | EngineKind::Sglang | EngineKind::Atom => "--served-model-name",
        EngineKind::TensorRtLlm => "--served_model_name",
        EngineKind::Triton => "the model's folder name in --model-repository",
        EngineKind::LlamaCpp => "--alias",
        EngineKind::OpenAi => "the server's model name setting",
    }
}

/// Why an adapter has no reading.
pub(crate) enum Unread {
    Failed(ScrapeError),
    /// The telemetry is this other engine's.
    Foreign(EngineKind),
}

impl From<ScrapeError> for Unread {
    fn from(error: ScrapeError) -> Self {
        Self::Failed(error)
    }
}

pub(crate) enum Adapter {
    Vllm(vllm::Vllm),
    Sglang(Box<sglang::Sglang>),
    Atom(atom::Atom),
    TensorRtLlm(Box<tensorrt_llm::TensorRtLlm>),
    Triton(triton::Triton),
    LlamaCpp(llama_cpp::LlamaCpp),
    OpenAi,
    /// A disaggregated front end, whose load is its workers'.
    FrontEnd,
}

impl Adapter {
    pub(crate) fn new(engine: EngineKind) -> Self {
        match engine {
            EngineKind::Vllm => Self::Vllm(vllm::Vllm::default()),
            EngineKind::Sglang => Self::Sglang(Box::default()),
            EngineKind::Atom => Self::Atom(atom::Atom::default()),
            EngineKind::TensorRtLlm => Self::TensorRtLlm(Box::default()),
            EngineKind::Triton => Self::Triton(triton::Triton::default()),
            EngineKind::LlamaCpp => Self::LlamaCpp(llama_cpp::LlamaCpp::default()),
            EngineKind::OpenAi => Self::OpenAi,
        }
    }

    /// Asks what holds until the engine restarts. Only silence is an error.
    pub(crate) async fn identify(
        &mut self,
        http: &Http,
        identity: &mut Identity,
    ) -> Result<(), ScrapeError> {
        match self {
            Self::Vllm(vllm) => vllm.identify(http, identity).await,
            Self::TensorRtLlm(_) | Self::FrontEnd => {
                identity.version = http.json("/version").await?.and_then(|j| text(&j["version"]));
                identity.apis = detect::apis(http, &identity.apis).await?;
                Ok(())
            }
            Self::Sglang(sglang) => sglang.identify(http, identity).await,
            Self::Atom(atom) => atom.identify(http, identity).await,
            Self::Triton(triton) => triton.identify(http, identity).await,
            Self::LlamaCpp(llama) => llama.identify(http, identity).await,
            Self::OpenAi => Ok(()),
        }
    }

    pub(crate) async fn read(&mut self, http: &Http) -> Result<Reading, Unread> {
        match self {
            Self::Vllm(vllm) => vllm.read(http).await,
            Self::Sglang(sglang) => sglang.read(http).await,
            Self::Atom(atom) => atom.read(http).await,
            Self::TensorRtLlm(tensorrt) => tensorrt.read(http).await,
            Self::Triton(triton) => triton.read(http).await,
            Self::LlamaCpp(llama) => llama.read(http).await,
            Self::OpenAi => Ok(openai::read()),
            Self::FrontEnd => Ok(Reading::default()),
        }
    }
}

pub(crate) fn health_paths(engine: EngineKind, models: &ModelList) -> &'static [&'static str] {
    match engine {
        EngineKind::Sglang => sglang::HEALTH,
        EngineKind::Triton => triton::HEALTH,
        EngineKind::OpenAi => openai::health_paths(models),
        _ => &["/health", "/v1/models"],
    }
}

/// Fills in the names that clients may send.
pub(crate) fn apply_models(identity: &mut Identity, models: &ModelList) {
    identity.served_models.clone_from(&models.names);
    let base = models.names.first().filter(|_| identity.qualifies_adapters);
    let selector =
        |name: &String| base.map_or_else(|| name.clone(), |base| format!("{base}:{name}"));
    identity.listed_adapters = models.adapters.iter().map(selector).collect();
    identity.context_length = identity.context_length.or(models.context_length);
    match identity.engine {
        EngineKind::Triton if !models.names.is_empty() => {
            identity.apis = triton::OPENAI_APIS.into()
        }
        // With several models it is a router, which goes by the name.
        EngineKind::LlamaCpp => identity.any_model_name &= models.names.len() <= 1,
        EngineKind::OpenAi => openai::add_untagged_names(&mut identity.served_models),
        _ => {}
    }
}

/// The series in `reply`, if they are `engine`'s; `None` if they are no engine's.
fn own_metrics(reply: Option<&Reply>, engine: EngineKind) -> Result<Option<Metrics<'_>>, Unread> {
    let Some(reply) = reply else { return Ok(None) };
    if reply.is_json_array() {
        reply.json()?;
        return Err(Unread::Foreign(EngineKind::TensorRtLlm));
    }
    let metrics = reply.prometheus()?;
    match engine_of(&metrics) {
        Some(found) if found != engine => Err(Unread::Foreign(found)),
        found => Ok(found.map(|_| metrics)),
    }
}

/// A short string, such as a version.
fn text(value: &Value) -> Option<String> {
    Some(value.as_str().filter(|text| !text.is_empty())?.chars().take(64).collect())
}

/// A JSON amount, in the terms of [`crate::reading::Rank`].
fn quantity(value: &Value) -> Option<f64> {
    value.as_f64().map(|number| if number >= 0.0 { number } else { f64::NAN })
}

/// The values that `label` takes in the series called `name`.
fn label_values(metrics: &Metrics, name: &str, label: &str) -> Vec<String> {
    distinct(metrics.samples(name).filter_map(|sample| sample.label(label)))
}

/// The cache tiers that have served hits, by their names in the contract.
fn cache_tiers(metrics: &Metrics, name: &str, labels: &[&str]) -> Option<Vec<String>> {
    let source = |sample: crate::prometheus::Sample| {
        Some(match labels.iter().find_map(|label| sample.label(label))?.as_ref() {
            "device" => "gpu",
            "host" => "cpu",
            "disk" => "disk",
            "total" => return None,
            _ => "external",
        })
    };
    let tiers = distinct(metrics.samples(name).filter(|s| s.value > 0.0).filter_map(source));
    (!tiers.is_empty()).then_some(tiers)
}

/// `a - b`, at least 0. Unlike `f64::max`, it keeps a NaN.
fn excess(a: f64, b: f64) -> f64 {
    if a < b { 0.0 } else { a - b }
}
