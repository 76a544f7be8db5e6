//! The route table: which paths pass, which pool gets them, and who may ask.

use std::collections::BTreeSet;
use std::slice;

use serde_json::{Value, json};

use super::clusters::{SUBSETS, has_token};
use super::listener::{API_KEYS, SEMANTIC_ROUTER, TOKEN, openai_error};
use super::{extension, filter, typed};
use crate::{Pool, Spec};

pub(super) const NAME: &str = "routes";

pub(super) fn table(spec: &Spec) -> Value {
    let message = "The gateway has no replicas for this model yet.";
    let no_replicas = openai_error(message, "server_error", "no_replicas");
    let alive = json!({ "status": "ok" });
    let can_serve = spec.pools.iter().any(|pool| !pool.endpoints.is_empty());
    let (status, ready) = if can_serve { (200, &alive) } else { (503, &no_replicas) };
    let mut routes = vec![
        health_check("/healthz", 200, &alive),
        health_check("/readyz", status, ready),
        refuse_other_paths(&spec.paths),
    ];
    for pool in &spec.pools {
        let named = json!({ "name": spec.headers.pool, "string_match": { "exact": pool.id } });
        routes.extend(pool_routes(pool, &named));
    }
    if let [only] = spec.pools.as_slice() {
        // With nothing to choose, a request is served even when the filter has named no pool.
        let unnamed = json!({ "name": spec.headers.pool, "present_match": false });
        routes.extend(pool_routes(only, &unnamed));
    }
    routes.push(answer(&[], 503, &no_replicas));
    let mut host = json!({ "name": "warmroute", "domains": ["*"], "routes": routes });
    if !spec.api_keys.is_empty() {
        host["typed_per_filter_config"] = json!({ API_KEYS: api_keys(&spec.api_keys) });
    }
    typed("config.route.v3.RouteConfiguration", json!({ "name": NAME, "virtual_hosts": [host] }))
}

fn pool_routes(pool: &Pool, selected: &Value) -> Vec<Value> {
    let subsets = pool.partly_served_paths().into_iter().map(|path| {
        let mut route = forward(pool, &[selected.clone(), path_is_one_of(slice::from_ref(path))]);
        route["route"]["metadata_match"]["filter_metadata"][SUBSETS][path] = true.into();
        route
    });
    subsets.chain([forward(pool, slice::from_ref(selected))]).collect()
}

fn health_check(path: &str, status: u16, body: &Value) -> Value {
    let mut route = answer(&[], status, body);
    route["match"] = json!({ "path": path });
    skipping(&[API_KEYS, SEMANTIC_ROUTER, filter::NAME], route)
}

fn refuse_other_paths(paths: &[String]) -> Value {
    let mut unlisted = path_is_one_of(paths);
    unlisted["invert_match"] = true.into();
    let message = "The gateway forwards only inference paths, such as /v1/chat/completions.";
    let error = openai_error(message, "invalid_request_error", "unknown_url");
    skipping(&[SEMANTIC_ROUTER, filter::NAME], answer(&[unlisted], 404, &error))
}

fn skipping(filters: &[&str], mut route: Value) -> Value {
    for name in filters {
        route["typed_per_filter_config"][name] =
            typed("config.route.v3.FilterConfig", json!({ "disabled": true }));
    }
    route
}

fn path_is_one_of(paths: &[String]) -> Value {
    json!({ "name": ":path", "string_match": { "safe_regex": { "regex": path_pattern(paths) } } })
}

/// Matches any of `paths`, with or without a query.
fn path_pattern(paths: &[String]) -> String {
    let mut pattern = String::from("(?:");
    for (index, path) in paths.iter().enumerate() {
        if index > 0 {
            pattern.push('|');
        }
        for character in path.chars() {
            match character {
                // No escapes or parameters: a replica might read them as another path.
                '*' => pattern.push_str("[^/?%;]+"),
                '/' | '_' => pattern.push(character),
                _ if character.is_ascii_punctuation() => pattern.extend(['\\', character]),
                _ => pattern.push(character),
            }
        }
    }
    pattern + r")(?:\?\C*)?"
}

fn answer(conditions: &[Value], status: u16, body: &Value) -> Value {
    json!({
        "match": { "prefix": "/", "headers": conditions },
        "direct_response": { "status": status, "body": { "inline_string": body.to_string() } },
        "response_headers_to_add": [{
            "header": { "key": "content-type", "value": "application/json" },
            "append_action": "OVERWRITE_IF_EXISTS_OR_ADD",
        }],
    })
}

fn forward(pool: &Pool, conditions: &[Value]) -> Value {
    let elsewhere = extension(
        "envoy.retry_host_predicates.previous_hosts",
        "retry.host.previous_hosts.v3.PreviousHostsPredicate",
        json!({}),
    );
    let mut route = json!({
        "match": { "prefix": "/", "headers": conditions },
        "route": {
            "cluster": pool.id,
            "timeout": "0s",
            "auto_host_rewrite": true,
            "retry_policy": {
                // In the first three the replica has not seen the request. Whether any other failure
                // is retried is up to the filter, request by request.
                "retry_on": "connect-failure,refused-stream,reset-before-request,retriable-headers",
                "retriable_headers": [{ "name": "x-warmroute-retry", "present_match": true }],
                "num_retries": 10,
                "retry_back_off": { "base_interval": "0.002s", "max_interval": "0.050s" },
                // A dead replica has the fewest requests, so least-request keeps drawing it.
                "retry_host_predicate": [elsewhere],
                "host_selection_retry_max_attempts": 20,
            },
        },
    });
    if has_token(pool) {
        route["typed_per_filter_config"][TOKEN] = replica_token();
    }
    route
}

/// The header is removed first so that one replica's token cannot follow a retry to a replica that
/// has none.
fn replica_token() -> Value {
    let mutations = json!({ "mutations": { "request_mutations": [
        { "remove": "authorization" },
        { "append": { "header": {
            "key": "authorization",
            "value": "%UPSTREAM_METADATA(warmroute:authorization)%",
        } } },
    ] } });
    typed("extensions.filters.http.header_mutation.v3.HeaderMutationPerRoute", mutations)
}

/// The keys live here, not in the listener, so that revoking one reaches open connections at once.
fn api_keys(keys: &[String]) -> Value {
    // Envoy refuses a repeated key, and prints it.
    let keys: BTreeSet<_> = keys.iter().collect();
    let credentials = keys.into_iter().map(|key| json!({ "key": key, "client": warmroute_core::admission::key_digest(key.as_bytes()) }));
    let fields = json!({
        "credentials": Vec::from_iter(credentials),
        "key_sources": [{ "header": "authorization" }, { "header": "x-api-key" }],
        "forwarding": { "header": warmroute_core::headers::KEY_DIGEST, "hide_credentials": true },
    });
    typed("extensions.filters.http.api_key_auth.v3.ApiKeyAuthPerRoute", fields)
}
