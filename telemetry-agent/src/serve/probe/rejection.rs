//! The probe's errors. To a caller each means "unknown", never "not cached".

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde::Serialize;
use serde_json::json;

/// The body is fixed by the protocol, so the cause in words travels in this header.
const DETAIL: &str = "x-warmroute-detail";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Code {
    InvalidRequest,
    ModelMismatch,
    RequestTooLarge,
    UnsupportedEncoding,
    ExpectedJson,
    UnsupportedProbeRequest,
    ProbeOverloaded,
    PreprocessingFailed,
    NotReady,
    SelectionUnavailable,
    NoReadyWorkers,
    ProbeTimeout,
}

impl Code {
    pub(super) fn because(self, detail: &'static str) -> Rejection {
        Rejection { code: self, detail }
    }

    fn status(self) -> StatusCode {
        match self {
            Self::InvalidRequest | Self::ModelMismatch => StatusCode::BAD_REQUEST,
            Self::RequestTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::UnsupportedEncoding | Self::ExpectedJson => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::UnsupportedProbeRequest => StatusCode::UNPROCESSABLE_ENTITY,
            Self::ProbeOverloaded => StatusCode::TOO_MANY_REQUESTS,
            Self::PreprocessingFailed => StatusCode::INTERNAL_SERVER_ERROR,
            Self::NotReady | Self::SelectionUnavailable | Self::NoReadyWorkers => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::ProbeTimeout => StatusCode::GATEWAY_TIMEOUT,
        }
    }
}

#[derive(Debug)]
pub(super) struct Rejection {
    code: Code,
    /// Static, so that it cannot quote a prompt.
    detail: &'static str,
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let Self { code, detail } = self;
        tracing::debug!(?code, detail, "probe refused");
        (code.status(), [(DETAIL, detail)], Json(json!({"error": {"code": code}}))).into_response()
    }
}
