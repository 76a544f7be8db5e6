//! The advisory probe: which replica would get this chat, how much of it is cached there, and how
//! busy it is. It only reads the merged view, and neither logs nor keeps a prompt.

mod body;
mod permit;
mod prediction;
mod rejection;
mod reply;
mod request;
mod reuse;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{self, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::post;

use self::body::ProbeBody;
use self::permit::{ProbePermit, Slots};
use self::rejection::{Code, Rejection};
use self::reply::Reply;
use self::request::Question;
use self::tokens::Tokenizers;
use crate::state::State;

const PATH: &str = "/v1/routing/probe";

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// From the request's headers to the reply.
    pub(crate) timeout: Duration,
    /// For each pool. Further probes are refused, not queued.
    pub(crate) concurrency: usize,
}

struct Probe {
    state: Arc<State>,
    tokenizers: Tokenizers,
    slots: Slots,
    timeout: Duration,
    /// Tells one run of one agent from another.
    instance: String,
}

impl Probe {
    fn new(state: Arc<State>, limits: Limits) -> Self {
        Self {
            tokenizers: Tokenizers::follow(state.watch_config()),
            slots: Slots::new(limits.concurrency),
            timeout: limits.timeout,
            instance: format!("warmroute-{:08x}", fastrand::u32(..)),
            state,
        }
    }

    async fn answer(
        &self,
        headers: &http::HeaderMap,
        upload: &mut ProbeBody,
    ) -> Result<Reply, Rejection> {
        let permit = self.slots.admit(self.state.fleet().pools.len())?;
        let work = async {
            request::check_headers(headers)?;
            let body = upload.read().await?;
            let question = Arc::new(permit.run(move || Question::parse(&body)).await??);
            prediction::predict(self, permit, headers, question).await
        };
        tokio::time::timeout(self.timeout, work)
            .await
            .map_err(|_| Code::ProbeTimeout.because("it took longer than --probe-timeout"))?
    }
}

pub(crate) fn router(state: Arc<State>, limits: Limits) -> axum::Router {
    let probe = Arc::new(Probe::new(state, limits));
    axum::Router::new().route(PATH, post(handle)).with_state(probe)
}

async fn handle(extract::State(probe): extract::State<Arc<Probe>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let mut upload = ProbeBody::new(body);
    match probe.answer(&head.headers, &mut upload).await {
        Ok(reply) => Json(reply).into_response(),
        Err(rejection) => {
            upload.discard(probe.timeout);
            rejection.into_response()
        }
    }
}
