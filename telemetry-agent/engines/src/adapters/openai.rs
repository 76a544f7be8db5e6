//! Any OpenAI-compatible server. It has a health check and no load figures.

use warmroute_config::EngineKind;

use crate::detect::ModelList;
use crate::reading::{Reading, distinct};

pub(super) fn health_paths(models: &ModelList) -> &'static [&'static str] {
    // A server that hides its name may be SGLang, whose `/health` generates.
    if models.denied || models.owner == Some(EngineKind::Sglang) {
        super::sglang::HEALTH
    } else {
        &["/health", "/v1/models"]
    }
}

pub(super) fn read() -> Reading {
    Reading::switched_off("no known load metrics: set `metrics_url` if they are on another port")
}

/// Ollama lists `name:latest` and also answers to `name`.
pub(super) fn add_untagged_names(names: &mut Vec<String>) {
    let untagged = names.iter().filter_map(|name| name.strip_suffix(":latest"));
    *names = distinct(names.iter().map(String::as_str).chain(untagged));
}
