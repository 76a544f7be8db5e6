//! Synthetic Kubernetes objects.

use std::net::SocketAddr;

use serde_json::{Value, json};
use warmroute_config::{KubeDiscovery, KubeTarget};

const POOL_GROUP: &str = "inference.networking.k8s.io";

/// The path that `object` is posted to.
pub(crate) fn collection(object: &Value) -> String {
    let version = object["apiVersion"].as_str().unwrap();
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = object["metadata"]["namespace"].as_str();
    let namespace = namespace.map(|name| format!("namespaces/{name}/")).unwrap_or_default();
    format!("/{root}/{version}/{namespace}{}s", object["kind"].as_str().unwrap().to_lowercase())
}

pub(crate) fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// A ready pod labelled `app`, with a port named `http`. It is on a node, so that deleting it
/// leaves it terminating.
pub(crate) fn pod(namespace: &str, name: &str, app: &str, addr: SocketAddr) -> Value {
    let ports = json!([{"name": "http", "containerPort": addr.port()}]);
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "labels": {"app": app}},
        "spec": {"nodeName": "node", "containers": [{"name": "engine", "image": "none", "ports": ports}]},
        "status": {"phase": "Running", "podIP": addr.ip(), "conditions": readiness(true)},
    })
}

pub(crate) fn readiness(ready: bool) -> Value {
    json!([{"type": "Ready", "status": if ready { "True" } else { "False" }}])
}

/// A slice of `service`, with ports `http` and `metrics`.
pub(crate) fn slice(namespace: &str, name: &str, service: &str, endpoints: Value) -> Value {
    let ipv6 = endpoints[0]["addresses"][0].as_str().is_some_and(|ip| ip.contains(':'));
    let labels = json!({"kubernetes.io/service-name": service});
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {"namespace": namespace, "name": name, "labels": labels},
        "addressType": if ipv6 { "IPv6" } else { "IPv4" },
        "ports": [{"name": "metrics", "port": 8002}, {"name": "http", "port": 8000}],
        "endpoints": endpoints,
    })
}

pub(crate) fn endpoint(pod: &str, ip: &str, conditions: Value) -> Value {
    json!({"addresses": [ip], "conditions": conditions, "targetRef": {"kind": "Pod", "name": pod}})
}

/// A stand-in for the InferencePool CRD: its names, without its validation.
pub(crate) fn pool_definition() -> Value {
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("inferencepools.{POOL_GROUP}"),
            "annotations": {"api-approved.kubernetes.io": "unapproved, a test fixture"},
        },
        "spec": {
            "group": POOL_GROUP, "scope": "Namespaced",
            "names": {"kind": "InferencePool", "plural": "inferencepools"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": anything}}],
        },
    })
}

pub(crate) fn pool(namespace: &str, name: &str, app: &str, ports: &[u16]) -> Value {
    let ports: Vec<_> = ports.iter().map(|port| json!({"number": port})).collect();
    json!({
        "apiVersion": format!("{POOL_GROUP}/v1"), "kind": "InferencePool",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"selector": {"matchLabels": {"app": app}}, "targetPorts": ports},
    })
}

/// Discovery in the client's own namespace.
pub(crate) fn find(target: KubeTarget, port: Option<&str>) -> KubeDiscovery {
    KubeDiscovery { namespace: None, target, port: port.map(str::to_owned) }
}

pub(crate) fn pods_of(app: &str) -> KubeTarget {
    KubeTarget::Pods([("app".to_owned(), app.to_owned())].into())
}
