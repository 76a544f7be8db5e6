//! The admin listener's routes.

use std::sync::Arc;

use axum::routing::get;
use http::StatusCode;

use crate::state::State;

pub(crate) fn router(state: Arc<State>) -> axum::Router {
    let readiness = move || async move {
        if state.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    axum::Router::new().route("/healthz", get(StatusCode::OK)).route("/readyz", get(readiness))
}
