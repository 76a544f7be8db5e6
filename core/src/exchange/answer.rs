//! The replies that the gateway gives by itself.

use super::Fallback;
use crate::Millis;
use crate::head::{Head, Listing};
use crate::http::models;
use crate::refusal::{ErrorShape, Refusal};
use crate::router::Router;

/// A JSON reply in place of a replica's.
#[derive(Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The HTTP status.
    pub status: u16,
    /// A word for the host's access log.
    pub code: &'static str,
    /// The headers, but for the content type.
    pub headers: Vec<(&'static str, String)>,
    /// The JSON.
    pub body: String,
}

impl Answer {
    /// The answer to a request that only asks about models, unless the host's own routes would know
    /// better.
    pub fn models(head: &Head, router: &Router, fallback: Fallback) -> Option<Self> {
        let (fleet, is_guest) = (router.fleet(), fallback == Fallback::HostRoutes);
        let body = match head.listing.as_ref()? {
            Listing::All if is_guest && fleet.pools.is_empty() => return None,
            Listing::All => models::list(fleet, head),
            Listing::One(name) => match models::one(fleet, head, name) {
                Some(card) => card,
                None if is_guest => return None,
                None => {
                    return Some(Self::refusing(&Refusal::unknown_model(name), head.error_shape));
                }
            },
        };
        Some(Self { status: 200, code: "warmroute_models", headers: Vec::new(), body })
    }

    /// The answer to a readiness probe, if no replica can serve. With no word from the agent the host
    /// balances by itself, and that counts as serving.
    pub fn unready(router: &Router, now: Millis) -> Option<Self> {
        let is_unready = router.pools.iter().all(|pool| router.has_no_ready_replica(pool, now));
        is_unready.then(|| Self::refusing(&Refusal::none_serving(), ErrorShape::OpenAi))
    }

    pub(super) fn refusing(refusal: &Refusal, shape: ErrorShape) -> Self {
        let headers =
            Vec::from_iter(refusal.retry_after().map(|it| ("retry-after", it.to_owned())));
        Self { status: refusal.status, code: refusal.code, headers, body: refusal.body_in(shape) }
    }
}
