//! The answers to `GET /v1/models` and `GET /v1/models/NAME`.

use hashbrown::HashSet;
use serde_json::{Value, json};

use crate::fleet::{Fleet, Pool};
use crate::head::Head;
use crate::refusal::ErrorShape;

fn card(name: &str, pool: &Pool, shape: ErrorShape) -> Value {
    let mut card = json!({"id": name, "object": "model", "created": 0, "owned_by": "warmroute"});
    let Some(fields) = card.as_object_mut() else { return card };
    // A longer prompt than some replicas take goes to one that takes it.
    let longest = pool.replicas.iter().filter_map(|replica| replica.context_length).max();
    fields.extend(longest.map(|tokens| ("max_model_len".to_owned(), tokens.into())));
    if shape == ErrorShape::Anthropic {
        let more =
            [("type", "model"), ("display_name", name), ("created_at", "1970-01-01T00:00:00Z")];
        fields.extend(more.map(|(field, value)| (field.to_owned(), value.into())));
    }
    card
}

/// Every model and adapter that the caller can name.
pub(crate) fn list(fleet: &Fleet, head: &Head) -> String {
    let (mut listed, mut cards) = (HashSet::new(), Vec::new());
    for pool in &fleet.pools {
        // Only a catch-all pool's aliases are models in their own right.
        let aliases = if pool.catch_all { &pool.aliases[..] } else { &[] };
        for name in std::iter::once(&pool.model).chain(aliases).chain(&pool.adapters) {
            if may_use(head, name, pool) && !is_placeholder(name, pool) && listed.insert(name) {
                cards.push(card(name, pool, head.error_shape));
            }
        }
    }
    let list = if head.error_shape == ErrorShape::Anthropic {
        let (first, last) =
            (cards.first().and_then(|it| it.get("id")), cards.last().and_then(|it| it.get("id")));
        json!({"object": "list", "data": cards, "has_more": false, "first_id": first, "last_id": last})
    } else {
        json!({"object": "list", "data": cards})
    };
    list.to_string()
}

pub(crate) fn one(fleet: &Fleet, head: &Head, name: &str) -> Option<String> {
    let has_name = |pool: &&Pool| {
        std::iter::once(&pool.model).chain(&pool.aliases).chain(&pool.adapters).any(|it| it == name)
    };
    let pool = fleet.pools.iter().find(has_name).filter(|pool| may_use(head, name, pool))?;
    (!is_placeholder(name, pool)).then(|| card(name, pool, head.error_shape).to_string())
}

fn may_use(head: &Head, name: &str, pool: &Pool) -> bool {
    head.may_use(&[name, if pool.catch_all { name } else { &pool.model }])
}

/// What a pool is called until its engines have said which model they serve.
fn is_placeholder(name: &str, pool: &Pool) -> bool {
    let mut served = pool.replicas.iter().flat_map(|replica| &replica.served_models);
    pool.catch_all && name == "default" && !served.any(|it| it == name)
}
