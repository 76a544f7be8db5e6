//! A request as one pool sees it: its names resolved, and its size in tokens.

use std::sync::Arc;

use super::scoring::Scorer;
use super::{Placement, Query, Subjects, Terms};
use crate::request::{Api, Mark, RequestFacts, id_hash};
use crate::router::Router;
use crate::routing::overlap;
use crate::routing::route::Route;
use crate::scan::Work;
use crate::state::index::Key;
use crate::state::pools::{Member, Naming, PoolView};
use crate::state::replicas::Slot;
use crate::state::residents::Earlier;
use crate::update::Footprint;
use crate::{Millis, mix};

/// The size assumed for a prompt that could not be measured.
const UNKNOWN_PROMPT_BYTES: u32 = 2_048;
/// How many messages back from its end a prompt is searched for the turn that it continues.
const TURN_MESSAGES: usize = 16;
/// The same in blocks of text, for a prompt that is one string.
const TURN_BLOCKS: usize = 64;

pub(super) struct Prompt<'a> {
    pub(super) pool: &'a Arc<PoolView>,
    pub(super) naming: Naming,
    pub(super) work: Work,
    pub(super) subjects: Subjects,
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
    /// The key by which its next turn will find it.
    turn_key: u64,
    /// The turn that it continues, if that is in flight or has ended lately.
    pub(super) earlier: Option<Earlier>,
}

/// Where this turn of a conversation ends, and then where earlier ones may have. One string does not
/// show its turns, but the next will repeat each whole block of it.
fn turn_ends(marks: &[Mark], api: Option<Api>) -> impl Iterator<Item = &Mark> {
    let has_messages = matches!(api, Some(Api::Chat | Api::Responses | Api::Messages));
    let ends = marks.iter().rev().filter(move |mark| mark.boundary == has_messages);
    ends.take(1 + if has_messages { TURN_MESSAGES } else { TURN_BLOCKS })
}

impl<'a> Prompt<'a> {
    /// `None` if no pool can be told.
    pub(super) fn of(
        router: &'a Router,
        query: &Query<'a>,
        terms: &Terms<'_>,
        now: Millis,
    ) -> Option<Self> {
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
            None if terms.work == Work::Free => 0.0,
            None => router.pool_estimate(pool.seed).tokens_per_byte,
        };
        let estimate = || (f64::from(bytes) * tokens_per_byte).ceil() as u32;
        let scope = mix(pool.seed, adapter.or(own_name).map_or(0, hash));
        let short = |hash: u64| hash as u32 | 1;
        // A 404 for a stored response, or for a path that we do not know, says nothing of the name.
        let api = query.api.filter(|_| response.is_none() && naming != Naming::Unknown);
        let subjects = Subjects {
            prompt: facts.marks.last().map_or(0, |last| short(mix(scope, last.hash))),
            name: api.map_or(0, |api| short(mix(mix(scope, name.map_or(0, hash)), api as u64))),
            key: short(mix(pool.seed, terms.key.into())),
        };
        let mut ends = turn_ends(&facts.marks, query.api).map(|mark| overlap::key(scope, mark).0);
        let turn_key = ends.next().unwrap_or(0);
        let earlier = ends.find_map(|key| router.residents.earlier(key, now));
        Some(Self {
            pool,
            naming,
            work: terms.work,
            subjects,
            model: own_name.unwrap_or(&pool.model),
            adapter: adapter.map(hash),
            scope,
            bytes,
            tokens: query.prompt_tokens.unwrap_or_else(estimate),
            tokens_per_byte,
            is_all_text: !facts.marks.is_empty() && facts.media == 0 && response.is_none(),
            session: query.session.map(|session| Key::session(pool.seed, session).0),
            response_home,
            turn_key,
            earlier,
        })
    }

    /// Whether it names an adapter that `member` says it has.
    pub(super) fn lists_adapter(&self, router: &Router, member: &Member) -> bool {
        let state = router.replicas.get(member.slot);
        self.adapter.zip(state).is_some_and(|(adapter, state)| state.holds_adapter(adapter))
    }

    pub(super) fn placement(
        &self,
        route: Route,
        scorer: &Scorer<'_>,
        facts: &RequestFacts,
    ) -> Placement {
        let mut keys = overlap::keys_to_remember(self.scope, &facts.marks);
        // A replica that has served an adapter probably still holds it.
        keys.extend(self.adapter.map(|_| Key::mark(self.scope).0));
        let key = |mark: &Mark| overlap::key(self.scope, mark).0;
        let opening = scorer.overlap.shared_opening;
        Placement {
            route,
            keys,
            session: self.session,
            streaming: facts.stream,
            footprint: Footprint {
                key: self.turn_key,
                continues: self.earlier.map_or(0, |earlier| earlier.key),
                shared_key: opening.as_ref().map_or(0, key),
                shared_tokens: opening.map_or(0, |mark| self.tokens_in(mark.offset)),
            },
            subjects: self.subjects,
            lost_response: facts.previous_response.filter(|_| self.response_home.is_none()),
            text_bytes: self.is_all_text.then_some(self.bytes),
            returned_after_ms: self.earlier.and_then(|earlier| earlier.idle_ms),
        }
    }

    pub(super) fn tokens_in(&self, bytes: u32) -> u32 {
        (f64::from(bytes) * self.tokens_per_byte) as u32
    }

    pub(super) fn session_home(&self, router: &Router) -> Option<Slot> {
        router.index.home(Key::pin(self.session?), &router.replicas)
    }
}
