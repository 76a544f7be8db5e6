//! The wasm filter's own resource. Replacing it swaps the module.

use std::path::Path;

use serde_json::{Value, json};

use super::{clusters, extension, typed};
use crate::Spec;

/// The filter's name in the chain, and its `vm_id`. Shared data outlives a swap only because the
/// id stays the same.
pub(super) const NAME: &str = "warmroute";
pub(super) const MESSAGE: &str = "filters.http.wasm.v3.Wasm";

pub(super) fn extension_config(spec: &Spec, module: &Path) -> Value {
    let config = json!({ "config": {
        "name": NAME,
        "vm_config": {
            "vm_id": NAME,
            "runtime": "envoy.wasm.runtime.v8",
            "code": { "local": { "filename": module.to_string_lossy() } },
        },
        "configuration": {
            "@type": "type.googleapis.com/google.protobuf.StringValue",
            "value": plugin_config(spec).to_string(),
        },
        "allow_on_headers_stop_iteration": !spec.filter.header_only,
        // A worker whose VM has crashed answers 503 until the back-off is over.
        "failure_policy": "FAIL_RELOAD",
        "reload_config": { "backoff": { "base_interval": "0.010s", "max_interval": "0.100s" } },
    } });
    typed("config.core.v3.TypedExtensionConfig", extension(NAME, MESSAGE, config))
}

fn plugin_config(spec: &Spec) -> Value {
    let filter = &spec.filter;
    let mut config = json!({
        "agents": Vec::from_iter((0..spec.agents.len()).map(clusters::agent_name)),
        "module_sha256": filter.module.sha256(),
        "header_only": filter.header_only,
        "filter_state": spec.access_log.is_some(),
        "paths": spec.paths,
    });
    if let Some(token) = &filter.agent_token {
        config["agent_token"] = token.as_str().into();
    }
    if let Some(fleet) = &filter.fleet {
        config["fleet"] = fleet.clone();
    }
    config
}
