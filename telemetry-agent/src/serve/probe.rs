//! The advisory probe: which replica would get this chat, how much of it is cached there, and how
//! busy it is. It only reads the merged view, and neither logs nor keeps a prompt.

mod body;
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
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::body::ProbeBody;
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
    /// Further probes are refused, not queued.
    pub(crate) concurrency: usize,
}

struct Probe {
    state: Arc<State>,
    tokenizers: Tokenizers,
    permits: Arc<Semaphore>,
    timeout: Duration,
    /// Tells one run of one agent from another.
    instance: String,
}

impl Probe {
    fn new(state: Arc<State>, limits: Limits) -> Self {
        Self {
            tokenizers: Tokenizers::follow(state.watch_config()),
            permits: Arc::new(Semaphore::new(limits.concurrency)),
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
        let permit = ProbePermit::take(&self.permits)?;
        let work = async {
            request::check_headers(headers)?;
            let body = upload.read().await?;
            let question = Arc::new(permit.run(move || Question::parse(&body)).await??);
            prediction::predict(self, &permit, headers, question).await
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

/// One probe's share of the concurrency.
struct ProbePermit(Arc<OwnedSemaphorePermit>);

impl ProbePermit {
    fn take(permits: &Arc<Semaphore>) -> Result<Self, Rejection> {
        let full = |_| Code::ProbeOverloaded.because("--probe-concurrency probes are running");
        Ok(Self(Arc::new(permits.clone().try_acquire_owned().map_err(full)?)))
    }

    /// Runs CPU-bound work away from the threads that scrape and stream. Such work cannot be
    /// cancelled, so it keeps the permit until it ends, even after its probe has timed out.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Rejection> {
        let permit = self.0.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|_| Code::PreprocessingFailed.because("preparing the prompt failed"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_outlives_its_probe_keeps_the_slot_and_blocks_no_task() {
        let permits = Arc::new(Semaphore::new(1));
        let (finish, finished) = std::sync::mpsc::channel::<()>();
        let probe = async { ProbePermit::take(&permits)?.run(move || finished.recv()).await };
        // This runtime has one thread, so the timer fires only if the work is elsewhere.
        assert!(tokio::time::timeout(Duration::from_millis(10), probe).await.is_err());
        assert!(ProbePermit::take(&permits).is_err());
        finish.send(()).unwrap();
        drop(permits.acquire().await.unwrap());
        assert!(ProbePermit::take(&permits).is_ok());
    }
}
