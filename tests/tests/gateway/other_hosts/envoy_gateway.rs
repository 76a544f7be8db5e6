//! examples/envoy-gateway, applied as Envoy Gateway's source (1.9) applies it.

use serde_json::{Value, json};
use warmroute_sim::replica::Replica;
use warmroute_tests::harness::*;

use super::stage::*;

const HEADER_ONLY: &str = "envoy-gateway/header-only.yaml";
const WITH_BODY: &str = "envoy-gateway/with-body.yaml";
const LISTENER: &str = "llm/inference/http";
const FILTER: &str = "envoy.filters.http.wasm/envoyextensionpolicy/llm/warmroute/wasm/0";

/// A Gateway whose listener has this name, with the route to the model and one more.
async fn stage(files: &[&str], listener_name: &str, fleet: &[Replica], agent: &Agent) -> Staged {
    let objects = objects(files);
    let only = |kind| specs(&objects, kind).next().unwrap();
    let (client, backend) = (only("ClientTrafficPolicy"), only("BackendTrafficPolicy"));

    let triggers = list(&backend["retry"]["retryOn"]["triggers"]).iter().filter_map(Value::as_str);
    let retries =
        retry_policy(&Vec::from_iter(triggers).join(","), &backend["retry"]["numRetries"]);
    let enabled =
        json!({"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {}});
    let routes = json!([
        {"match": {"path": "/v1/embeddings"}, "route": {"cluster": "model"}},
        {
            "match": {"prefix": "/v1"},
            "route": {
                "cluster": "model",
                "timeout": backend["timeout"]["http"]["requestTimeout"],
                // It follows from a `requestTimeout` of 0, so nothing ends a request that hangs.
                "idle_timeout": "0s",
                "retry_policy": retries,
            },
            "typed_per_filter_config": {FILTER: enabled},
        },
    ]);
    let mut listener = listener(json!([{"name": "all", "domains": ["*"], "routes": routes}]));
    apply_client_policy(&mut listener, client);
    let mut model = cluster("model", fleet.iter().map(Replica::addr));
    let sources = &backend["loadBalancer"]["endpointOverride"]["extractFrom"];
    model["load_balancing_policy"] = override_host(sources.clone());

    let plugin = &only("EnvoyExtensionPolicy")["wasm"][0];
    let mut filter = wasm(FILTER, "envoyextensionpolicy/llm/warmroute/wasm/0", &plugin["config"]);
    filter["disabled"] = true.into();
    filter["typed_config"]["config"]["fail_open"] = plugin["failOpen"].clone();
    let mut clusters = vec![model];
    for patch in specs(&objects, "EnvoyPatchPolicy").flat_map(|spec| list(&spec["jsonPatches"])) {
        let (path, mut value) = (&patch["operation"]["path"], patch["operation"]["value"].clone());
        if path == "" {
            let endpoint = "/load_assignment/endpoints/0/lb_endpoints/0/endpoint/address";
            *value.pointer_mut(endpoint).unwrap() = address(agent.addr());
            clusters.push(value);
        } else if patch["name"] == listener_name {
            // Its JSONPath is taken to find the filter.
            filter["typed_config"]["config"][&path.as_str().unwrap()[1..]] = value;
        }
    }
    listener.pointer_mut(MANAGER).unwrap()["http_filters"]
        .as_array_mut()
        .unwrap()
        .insert(0, filter);
    Staged::start(listener, clusters).await
}

fn apply_client_policy(listener: &mut Value, policy: &Value) {
    let set = |field: &mut Value, size: &Value| {
        if let Some(size) = size.as_str() {
            *field = (size.strip_suffix("Mi").unwrap().parse::<u32>().unwrap() << 20).into();
        }
    };
    set(&mut listener["per_connection_buffer_limit_bytes"], &policy["connection"]["bufferLimit"]);
    let manager = listener.pointer_mut(MANAGER).unwrap();
    let (windows, wanted) = (&mut manager["http2_protocol_options"], &policy["http2"]);
    set(&mut windows["initial_stream_window_size"], &wanted["initialStreamWindowSize"]);
    set(&mut windows["initial_connection_window_size"], &wanted["initialConnectionWindowSize"]);

    let names = list(&policy["headers"]["earlyRequestHeaders"]["remove"]);
    let mutations = Vec::from_iter(names.iter().map(|name| json!({"remove": name})));
    let message = "http.early_header_mutation.header_mutation.v3.HeaderMutation";
    manager["early_header_mutation_extensions"] =
        json!([extension("early", message, json!({"mutations": mutations}))]);
}

#[tokio::test]
async fn the_policies_serve_without_an_agent_and_pick_with_one() {
    let fleet = replicas::<2>();
    let mut agent = agent_of(&fleet).await;
    agent.process.kill();
    let gateway = stage(&[HEADER_ONLY], LISTENER, &fleet, &agent).await;
    gateway.assert_serves_before_its_agent(&mut agent).await;
    assert_strips_routing_headers(&fleet, embedding(), async |it| gateway.ok(it).await).await;
    gateway.assert_keeps_a_session_until_its_replica_dies(&fleet).await;
}

#[tokio::test]
async fn the_filter_reads_large_prompts_under_either_name_for_the_listener() {
    for name in [LISTENER, "tcp-80"] {
        let fleet = replicas::<2>();
        let agent = agent_of(&fleet).await;
        let gateway = stage(&[HEADER_ONLY, WITH_BODY], name, &fleet, &agent).await;
        gateway.until_fresh().await;
        gateway.assert_picks_by_prompt().await;
    }
}

#[tokio::test]
async fn a_patch_that_misses_its_listener_is_reported_and_hangs_no_request() {
    let fleet = replicas::<2>();
    let agent = agent_of(&fleet).await;
    let gateway = stage(&[HEADER_ONLY, WITH_BODY], "tcp-8080", &fleet, &agent).await;
    until("the filter names the fault", async || {
        let is_fresh = gateway.ok(&chat("hello")).await.freshness() == "fresh";
        is_fresh && gateway.envoy.log().contains("Set allow_on_headers_stop_iteration")
    })
    .await;
    gateway.assert_keeps_a_session_until_its_replica_dies(&fleet).await;
}
