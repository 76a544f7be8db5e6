//! The traffic listener and its filter chain. Changing it makes clients reconnect, so whatever
//! changes often lives in the other files.

use std::net::SocketAddr;
use std::path::Path;

use serde_json::{Value, json};

use super::{
    FILTER, RETRIES, ROUTES, clusters, extension, file_source, filter, routes, socket_address, tls,
    typed,
};
use crate::Spec;

/// The listener's name, and the prefix of its HTTP stats.
pub(crate) const LISTENER: &str = "traffic";
pub(super) const TOKEN: &str = "token";
pub(super) const API_KEYS: &str = "api_keys";
pub(super) const SEMANTIC_ROUTER: &str = "semantic_router";

/// The filter holds at most 32 MiB of a body. The rest is room for the read that crosses that mark,
/// since Envoy answers 413 above this.
const BUFFER_BYTES: u32 = 40 << 20;

pub(super) fn traffic(spec: &Spec, dir: &Path) -> Value {
    let strip = spec.headers.stripped.iter().map(|name| json!({ "remove": name }));
    let manager = json!({
        "rds": { "route_config_name": routes::NAME, "config_source": file_source(dir, ROUTES.file) },
        "http_filters": http_filters(spec, dir),
        // Runs before routing and every filter, whatever state the wasm VM is in.
        "early_header_mutation_extensions": [extension(
            "strip_routing_headers",
            "http.early_header_mutation.header_mutation.v3.HeaderMutation",
            json!({ "mutations": Vec::from_iter(strip) }),
        )],
        // Every client is external, so its x-envoy-* retry and time-out headers are dropped.
        "use_remote_address": true,
        "skip_xff_append": true,
        "preserve_external_request_id": true,
        "always_set_request_id_in_response": true,
        // The list of paths is checked against the same text that a replica gets.
        "normalize_path": true,
        "merge_slashes": true,
        "path_with_escaped_slashes_action": "UNESCAPE_AND_FORWARD",
        // These bound the upload alone. A reply may take as long as it likes.
        "request_headers_timeout": "60s",
        "request_timeout": "600s",
        "http_protocol_options": { "accept_http_10": true, "default_host_for_http_10": "warmroute" },
        // On HTTP/2 the stream's window is also its buffer limit.
        "http2_protocol_options": {
            "initial_stream_window_size": BUFFER_BYTES,
            "initial_connection_window_size": BUFFER_BYTES,
        },
        "local_reply_config": local_replies(),
        "access_log": Vec::from_iter(spec.access_log.as_deref().map(access_log)),
    });
    let mut listener = listener(spec.listen, manager);
    if let Some(pair) = &spec.tls {
        listener["filter_chains"][0]["transport_socket"] = tls::downstream(pair);
    }
    typed("config.listener.v3.Listener", listener)
}

/// A listener that sends everything to `cluster`.
pub(crate) fn router_alone(address: SocketAddr, cluster: &str) -> Value {
    let route =
        json!({ "match": { "prefix": "/" }, "route": { "cluster": cluster, "timeout": "0s" } });
    let manager = json!({
        "route_config": { "virtual_hosts": [{ "name": "all", "domains": ["*"], "routes": [route] }] },
        "http_filters": [router(&[])],
    });
    listener(address, manager)
}

fn listener(address: SocketAddr, mut manager: Value) -> Value {
    manager["stat_prefix"] = LISTENER.into();
    // A long prefill, or a reply that is not streamed, can be silent for many minutes.
    manager["stream_idle_timeout"] = "0s".into();
    let manager = extension(
        "envoy.filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        manager,
    );
    let mut socket = socket_address(address);
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket["socket_address"]["ipv4_compat"] = true.into();
    }
    json!({
        "name": LISTENER,
        "address": socket,
        // With SO_REUSEPORT a second Envoy would silently take half of the connections.
        "enable_reuse_port": false,
        // LLM clients hold few connections for long, so chance would load the workers unevenly.
        "connection_balance_config": { "exact_balance": {} },
        "per_connection_buffer_limit_bytes": BUFFER_BYTES,
        "filter_chains": [{ "filters": [manager] }],
    })
}

fn http_filters(spec: &Spec, dir: &Path) -> Vec<Value> {
    let mut api_keys = extension(API_KEYS, "filters.http.api_key_auth.v3.ApiKeyAuth", json!({}));
    // The route table turns it on when there are keys.
    api_keys["disabled"] = true.into();
    let wasm = filter::discovered(filter::NAME, dir, FILTER);
    let semantic_router = spec.semantic_router.as_ref().map(|_| semantic_router());
    [Some(api_keys), semantic_router, Some(wasm), Some(router(&upstream_filters(dir)))]
        .into_iter()
        .flatten()
        .collect()
}

/// These run once the replica is chosen, and again on a retry. They are the router's and not each
/// cluster's, since a VM's stats are named after whichever owner starts it.
fn upstream_filters(dir: &Path) -> [Value; 3] {
    [
        // The routes of a pool with tokens tell it what to do.
        extension(TOKEN, "filters.http.header_mutation.v3.HeaderMutation", json!({})),
        filter::discovered(filter::RETRIES, dir, RETRIES),
        extension("codec", "filters.http.upstream_codec.v3.UpstreamCodec", json!({})),
    ]
}

fn router(upstream: &[Value]) -> Value {
    let fields = json!({ "suppress_envoy_headers": true, "upstream_http_filters": upstream });
    extension("envoy.filters.http.router", "filters.http.router.v3.Router", fields)
}

/// The modes that the semantic router expects. It switches streamed replies to `STREAMED` itself.
fn semantic_router() -> Value {
    let fields = json!({
        "grpc_service": { "envoy_grpc": { "cluster_name": clusters::SEMANTIC_ROUTER } },
        "processing_mode": { "request_body_mode": "BUFFERED", "response_body_mode": "BUFFERED" },
        "allow_mode_override": true,
        "message_timeout": "300s",
    });
    extension(SEMANTIC_ROUTER, "filters.http.ext_proc.v3.ExternalProcessor", fields)
}

pub(super) fn openai_error(message: &str, kind: &str, code: &str) -> Value {
    json!({ "error": { "message": message, "type": kind, "code": code } })
}

/// Gives Envoy's own refusals the shape that OpenAI's clients can show.
fn local_replies() -> Value {
    let unauthorized = json!({ "status_code_filter": { "comparison": {
        "op": "EQ",
        "value": { "default_value": 401, "runtime_key": "warmroute.unauthorized_status" },
    } } });
    let no_key = "Send a valid API key, as a bearer token or in x-api-key.";
    let no_key = openai_error(no_key, "invalid_request_error", "invalid_api_key");
    let flags = ["UH", "UF", "UC", "UR", "UO", "URX", "NC", "UPE"];
    let unreachable = openai_error("%LOCAL_REPLY_BODY%", "server_error", "replica_unavailable");
    json!({ "mappers": [
        {
            "filter": unauthorized,
            "headers_to_add": [{ "header": { "key": "www-authenticate", "value": "Bearer" } }],
            "body_format_override": { "json_format": no_key },
        },
        {
            "filter": { "response_flag_filter": { "flags": flags } },
            "body_format_override": { "json_format": unreachable },
        },
    ] })
}

fn access_log(path: &Path) -> Value {
    let mut line = json!({
        "time": "%START_TIME%",
        "request_id": "%REQ(x-request-id)%",
        "method": "%REQ(:method)%",
        "path": "%PATH(NQ)%",
        "status": "%RESPONSE_CODE%",
        "flags": "%RESPONSE_FLAGS%",
        "duration_ms": "%DURATION%",
        "replica": "%UPSTREAM_REMOTE_ADDRESS%",
        "attempts": "%UPSTREAM_REQUEST_ATTEMPT_COUNT%",
    });
    for key in
        ["model", "reason", "picked", "freshness", "telemetry_age_ms", "predicted_cached_tokens"]
    {
        line[key] = format!("%FILTER_STATE(wasm.warmroute_{key}:PLAIN)%").into();
    }
    let fields = json!({ "path": path.to_string_lossy(), "log_format": { "json_format": line } });
    extension("envoy.access_loggers.file", "access_loggers.file.v3.FileAccessLog", fields)
}
