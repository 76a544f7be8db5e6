//! A request as one pool sees it: its names resolved, and its size in tokens.

use std::sync::Arc;

use super::Query;
use crate::mix;
use crate::request::id_hash;
use crate::router::Router;
use crate::state::index::Key;
use crate::state::pools::{Naming, PoolView};
use crate::state::replicas::Slot;

/// The size assumed for a prompt that could not be measured.
const UNKNOWN_PROMPT_BYTES: u32 = 2_048;

pub(super) struct Prompt<'a> {
    pub(super) pool: &'a Arc<PoolView>,
    pub(super) naming: Naming,
    /// The logical model, for the record.
    pub(super) model: &'a str,
    /// The hash of the adapter's name.
    pub(super) adapter: Option<u64>,
    /// Keeps its marks apart from those of other models and adapters, which share no cache.
    pub(super) scope: u64,
    pub(super) bytes: u32,
    pub(super) tokens: u32,
    pub(super) tokens_per_byte: f64,
    /// Whether `bytes` measures all that the engine will count.
    pub(super) is_all_text: bool,
    /// Its session's key in the index.
    pub(super) session: Option<u64>,
    /// The replica that holds the stored response which it names.
    pub(super) response_home: Option<Slot>,
}

impl<'a> Prompt<'a> {
    /// `None` if no pool can be told.
    pub(super) fn of(router: &'a Router, query: &Query<'a>) -> Option<Self> {
        let facts = query.facts;
        let name = query.model.or(facts.model.as_deref());
        let response = facts.previous_response.map(Key::response);
        let response_home = response.and_then(|key| router.index.home(key, &router.replicas));
        // A request to fetch or cancel a stored response names no model.
        let home_pool = match (name, response_home.and_then(|slot| router.replicas.get(slot))) {
            (None, Some(home)) => router.pools.holding(home.id),
            _ => None,
        };
        let (pool, naming) = match home_pool {
            Some(pool) => (pool, Naming::Unnamed),
            None => router.pools.resolve(name)?,
        };

        // A catch-all pool may hold several models.
        let (own_name, adapter) = match naming {
            Naming::Model if pool.catch_all => (name, None),
            Naming::Adapter => (None, name),
            _ => (None, None),
        };
        let hash = |name: &str| id_hash(name.as_bytes());
        let bytes = match facts.prompt_bytes {
            0 if facts.marks.is_empty() => UNKNOWN_PROMPT_BYTES,
            bytes => bytes.max(1),
        };
        let tokens_per_byte = match query.prompt_tokens {
            Some(tokens) => f64::from(tokens) / f64::from(bytes),
            None => router.scales.get(&pool.seed).copied().unwrap_or_default().tokens_per_byte(),
        };
        let estimate = || (f64::from(bytes) * tokens_per_byte).ceil() as u32;
        Some(Self {
            pool,
            naming,
            model: own_name.unwrap_or(&pool.model),
            adapter: adapter.map(hash),
            scope: mix(pool.seed, adapter.or(own_name).map_or(0, hash)),
            bytes,
            tokens: query.prompt_tokens.unwrap_or_else(estimate),
            tokens_per_byte,
            is_all_text: !facts.marks.is_empty() && facts.media == 0 && response.is_none(),
            session: query.session.map(|session| Key::session(pool.seed, session).0),
            response_home,
        })
    }

    pub(super) fn session_home(&self, router: &Router) -> Option<Slot> {
        router.index.home(Key::pin(self.session?), &router.replicas)
    }
}
