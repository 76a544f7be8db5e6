//! examples/istio, applied as Istio's source (1.32, unreleased) applies it.

use std::net::SocketAddr;

use serde_json::{Value, json};
use warmroute_core::headers;
use warmroute_sim::replica::Replica;
use warmroute_tests::harness::*;

use super::stage::*;
use crate::support::serve;

const MODEL_CLUSTER: &str = "outbound|8000||qwen3-8b.llm.svc.cluster.local";
const AGENT_CLUSTER: &str = "outbound|9700||warmroute-agent.llm.svc.cluster.local";
const PICKER_CLUSTER: &str = "outbound|9002||picker-for-qwen3-8b.llm.svc.cluster.local";
const EXT_PROC: &str = "envoy.filters.http.ext_proc";
const ROUTE: &str = "/route_config/virtual_hosts/0/routes/0";
const OTHER_HOST: &str = "other.example.com";

/// A Gateway with a route to the model, and another host name that is someone else's.
struct Istio {
    listener: Value,
    clusters: Vec<Value>,
}

impl Istio {
    async fn new(fleet: &[Replica]) -> Self {
        let retry_on =
            "connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes";
        let host = |domain, name, cluster| {
            let retries = retry_policy(retry_on, &json!(2));
            let action = json!({"cluster": cluster, "timeout": "0s", "retry_policy": retries});
            let route = json!({"name": name, "match": {"prefix": "/"}, "route": action});
            json!({"name": domain, "domains": [domain], "routes": [route]})
        };
        let hosts =
            [host("*", "llm.qwen3-8b.0", MODEL_CLUSTER), host(OTHER_HOST, "other", "other")];
        let other = serve(axum::Router::new().fallback(async || "another service")).await;
        let clusters = vec![
            cluster(MODEL_CLUSTER, fleet.iter().map(Replica::addr)),
            cluster("other", [other]),
        ];
        Self { listener: listener(json!(hosts)), clusters }
    }

    async fn with_filter(fleet: &[Replica], agent: &Agent, variant: &str) -> Staged {
        let mut istio = Self::new(fleet).await;
        istio.clusters.push(cluster(AGENT_CLUSTER, [agent.addr()]));
        istio.apply(&objects(&["istio/routing.yaml", variant])).await
    }

    /// What Istio adds when the route leads to an InferencePool. The picker's Service is HTTP/2.
    fn add_inference_pool(&mut self, picker: SocketAddr) {
        let mut picker = cluster(PICKER_CLUSTER, [picker]);
        use_http2(&mut picker);
        self.clusters.extend([picker, cluster("dummy", [])]);
        let pick = json!({"key": "envoy.lb", "path": [{"key": headers::DESTINATION}]});
        self.clusters[0]["load_balancing_policy"] = override_host(json!([{"metadata": pick}]));
        let namespaces = json!({"untyped": ["envoy.lb"]});
        let off_by_default = json!({
            "grpc_service": {"envoy_grpc": {"cluster_name": "dummy"}, "timeout": "10s"},
            "failure_mode_allow": true,
            "processing_mode": {"request_header_mode": "SKIP", "response_header_mode": "SKIP"},
            "message_timeout": "1000s",
            "metadata_options": {"receiving_namespaces": namespaces, "forwarding_namespaces": namespaces},
        });
        let message = "filters.http.ext_proc.v3.ExternalProcessor";
        self.filters().insert(0, extension(EXT_PROC, message, off_by_default));
    }

    async fn apply(mut self, objects: &[Value]) -> Staged {
        for plugin in specs(objects, "WasmPlugin") {
            assert_eq!(plugin["failStrategy"], "FAIL_OPEN", "a failed download would deny all");
            let mut filter = wasm("llm.warmroute", "", &plugin["pluginConfig"]);
            filter["typed_config"]["config"]["failure_policy"] = "FAIL_OPEN".into();
            self.filters().insert(0, filter);
        }
        for rule in specs(objects, "DestinationRule") {
            if rule["trafficPolicy"]["connectionPool"]["http"]["h2UpgradePolicy"] == "UPGRADE" {
                use_http2(self.cluster_of(&rule["host"]));
            }
        }
        for patch in specs(objects, "EnvoyFilter").flat_map(|spec| list(&spec["configPatches"])) {
            self.patch(patch);
        }
        // An init container would put the module there.
        let listener = self.listener.to_string().replace("/var/local/warmroute/", "");
        Staged::start(listener.parse().unwrap(), self.clusters).await
    }

    fn patch(&mut self, patch: &Value) {
        let (wanted, value) = (&patch["match"], &patch["patch"]["value"]);
        let filter = &wanted["listener"]["filterChain"]["filter"]["subFilter"]["name"];
        let position = self.filters().iter().position(|it| it["name"] == *filter);
        let operation = patch["patch"]["operation"].as_str().unwrap();
        match (patch["applyTo"].as_str().unwrap(), operation) {
            ("LISTENER", "MERGE") => merge(&mut self.listener, value),
            ("NETWORK_FILTER", "MERGE") => merge(self.manager(), &value["typed_config"]),
            ("HTTP_FILTER", "INSERT_FIRST") => self.filters().insert(0, value.clone()),
            ("HTTP_FILTER", "INSERT_BEFORE") => {
                self.filters().insert(position.unwrap(), value.clone())
            }
            ("HTTP_FILTER", "MERGE") => merge(&mut self.filters()[position.unwrap()], value),
            ("HTTP_ROUTE", "MERGE") => {
                let route = self.manager().pointer_mut(ROUTE).unwrap();
                assert_eq!(route["name"], wanted["routeConfiguration"]["vhost"]["route"]["name"]);
                merge(route, value);
            }
            ("CLUSTER", "MERGE") => merge(self.cluster_of(&wanted["cluster"]["service"]), value),
            other => panic!("{other:?} is not staged"),
        }
    }

    fn manager(&mut self) -> &mut Value {
        self.listener.pointer_mut(MANAGER).unwrap()
    }

    fn filters(&mut self) -> &mut Vec<Value> {
        self.manager()["http_filters"].as_array_mut().unwrap()
    }

    fn cluster_of(&mut self, service: &Value) -> &mut Value {
        let is_its = |name: &Value| name.as_str().unwrap().rsplit('|').next() == service.as_str();
        self.clusters.iter_mut().find(|cluster| is_its(&cluster["name"])).unwrap()
    }
}

/// As protobuf merges: messages field by field, and lists by appending.
fn merge(into: &mut Value, patch: &Value) {
    match (into, patch) {
        (into @ Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(key, value)| merge(&mut into[key], value));
        }
        (Value::Array(items), Value::Array(more)) => items.extend_from_slice(more),
        (into, _) => *into = patch.clone(),
    }
}

fn use_http2(cluster: &mut Value) {
    const OPTIONS: &str = "upstreams.http.v3.HttpProtocolOptions";
    let fields = json!({"explicit_http_config": {"http2_protocol_options": {}}});
    cluster["typed_extension_protocol_options"][format!("envoy.extensions.{OPTIONS}")] =
        extension("", OPTIONS, fields)["typed_config"].take();
}

/// The plugin is on every host name of the Gateway.
async fn assert_leaves_other_hosts_alone(gateway: &Staged) {
    let client = http_client().build().unwrap();
    let models = client.get(format!("{}/v1/models", gateway.url));
    let chat = client.post(format!("{}/v1/chat/completions", gateway.url));
    for request in [models, chat.json(&json!({"model": "another", "messages": []}))] {
        let reply = request.header("host", OTHER_HOST).send().await.unwrap();
        assert_eq!(reply.text().await.unwrap(), "another service");
    }
}

#[tokio::test]
async fn a_wasm_plugin_serves_without_its_agent_and_picks_with_it() {
    let fleet = replicas::<2>();
    let mut agent = agent_of(&fleet).await;
    agent.process.kill();
    let gateway = Istio::with_filter(&fleet, &agent, "istio/header-only.yaml").await;
    assert_leaves_other_hosts_alone(&gateway).await;
    gateway.assert_serves_before_its_agent(&mut agent).await;
    assert_leaves_other_hosts_alone(&gateway).await;
    assert_strips_routing_headers(&fleet, embedding(), async |it| gateway.ok(it).await).await;
    gateway.assert_keeps_a_session_until_its_replica_dies(&fleet).await;
}

#[tokio::test]
async fn an_envoy_filter_picks_by_prompt_and_retries_until_the_first_token() {
    let fleet = replicas::<2>();
    let mut agent = agent_of(&fleet).await;
    agent.process.kill();
    let gateway = Istio::with_filter(&fleet, &agent, "istio/with-body.yaml").await;
    gateway.assert_serves_before_its_agent(&mut agent).await;
    assert_leaves_other_hosts_alone(&gateway).await;
    gateway.assert_picks_by_prompt().await;
    let send = async |request: &Request| gateway.ok(request).await;
    assert_hides_a_failure_before_the_first_token(&fleet, chat(&text(2, 8_000)), send).await;
}

#[tokio::test]
async fn the_picker_serves_an_inference_pool_and_stays_within_it() {
    let fleet = replicas::<3>();
    let (pool, canary) = fleet.split_at(2);
    // With no Kubernetes here, a backend ref stands for the InferencePool.
    let mut config = config(canary);
    let refs = config["providers"]["models"][0]["backend_refs"].as_array_mut().unwrap();
    refs.push(json!({"name": "qwen3-8b", "endpoint": pool[0].url()}));
    let agent = Agent::start(config, &["--picker=127.0.0.1:0", "--picker-fallbacks=2"]).await;
    agent.admin.until_fresh().await;

    let mut istio = Istio::new(pool).await;
    istio.add_inference_pool(agent.process.addr("picker"));
    let gateway = istio.apply(&objects(&["istio/picker.yaml"])).await;
    // Envoy would take turns among its own endpoints after a pick outside them.
    for seed in 10..18 {
        let reply = gateway.ok(&chat(&text(seed, 100_000))).await;
        assert!(reply.is_from(&pool[0]) && reply.freshness() == "fresh", "{reply:?}");
    }
}
