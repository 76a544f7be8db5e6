//! Health checks. None of them makes an engine generate.

use crate::adapters::triton;
use crate::error::{Fault, ScrapeError};
use crate::http::Http;

/// Tries an engine's health routes in order, and keeps to the first that exists.
#[derive(Debug)]
pub(crate) struct HealthCheck {
    paths: &'static [&'static str],
    /// A sidecar says 200 to `/health` itself, so a later route must pass as well.
    has_sidecar: bool,
}

/// What a health check showed.
#[derive(Debug)]
pub(crate) enum Verdict {
    Ready,
    /// The server answers, but has none of the routes.
    NoRoute,
    NotReady(ScrapeError),
    Silent(ScrapeError),
}

impl HealthCheck {
    pub(crate) fn new(paths: &'static [&'static str], has_sidecar: bool) -> Self {
        Self { paths, has_sidecar }
    }

    pub(crate) async fn run(&mut self, http: &Http) -> Verdict {
        for (index, path) in self.paths.iter().enumerate() {
            let reply = match http.get(path).await {
                Ok(reply) if reply.is_absent() => continue,
                Ok(reply) => reply,
                Err(error) if error.is_silence() => return Verdict::Silent(error),
                Err(_) => continue,
            };
            if reply.status == 400 && !triton::means_not_ready(http, path).await {
                continue;
            }
            if self.has_sidecar && *path == "/health" && reply.status.is_success() {
                continue;
            }
            if !self.has_sidecar {
                self.paths = &self.paths[index..];
            }
            // A refusal to tell still shows a live server.
            return match reply.status.as_u16() {
                400 | 500.. => Verdict::NotReady(reply.status_error(Fault::NotReady)),
                _ => Verdict::Ready,
            };
        }
        Verdict::NoRoute
    }
}
