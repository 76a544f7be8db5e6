//! An OpenAI-compatible server with a health check and nothing else.

use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::{Call, Dialect, OPENAI_AND_ANTHROPIC};
use crate::replica::scheduler::Cadence;

pub(super) const DIALECT: Dialect = Dialect {
    apis: OPENAI_AND_ANTHROPIC,
    routes,
    metrics_port: None,
    load_paths: &["/health"],
    guards: |path| path != "/health",
    cadence: Cadence::Live,
    early_headers: |_| true,
    checks_model: false,
    qualifies_adapters: false,
    takes_rank: false,
    isolates_salt: false,
    publisher: None,
};

fn routes(call: &Call) -> Option<Response> {
    Some(match (call.method, call.path) {
        ("GET", "/health") => call.process.health().into_response(),
        ("GET", "/v1/models") => call.models("simulated", Value::Null),
        _ => return None,
    })
}
