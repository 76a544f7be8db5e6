//! Follows a Service, a pod selector or an InferencePool.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher;
use kube::{Api, Client};
use serde::Deserialize;
use tokio::sync::watch;
use warmroute_config::{KubeDiscovery, KubeTarget};
use warmroute_problems::Problems;

use crate::endpoints::{self, Endpoint, Listing, PodPorts};
use crate::faults::Activity;
use crate::follow::Follower;

pub(crate) async fn run(
    client: Client,
    faults: Problems,
    target: KubeDiscovery,
    sender: watch::Sender<Option<Vec<Endpoint>>>,
) {
    let namespace = target.namespace.as_deref().unwrap_or(client.default_namespace()).to_owned();
    let scope = Scope { client, faults, namespace, target };
    let activity = Activity::new(format!("find every replica of {}", scope.target), &scope.faults);
    let mut out = Publisher { sender, activity };
    match &scope.target.target {
        KubeTarget::Service(name) => scope.follow_service(name, &mut out).await,
        KubeTarget::InferencePool(name) => scope.follow_pool(name, &mut out).await,
        KubeTarget::Pods(labels) => {
            let mut pods = scope.pods(labels, PodPorts::One(scope.target.port.clone()));
            loop {
                out.publish(pods.changed().await, "no pod has these labels");
            }
        }
    }
}

struct Publisher {
    sender: watch::Sender<Option<Vec<Endpoint>>>,
    activity: Activity,
}

impl Publisher {
    fn publish(&mut self, objects: &BTreeMap<String, Listing>, if_none: &str) {
        match objects.values().find_map(|listing| listing.as_ref().err()) {
            Some(cause) => self.activity.failed(cause.clone()),
            None if objects.is_empty() => self.activity.failed(if_none.to_owned()),
            None => self.activity.succeeded(),
        }
        let endpoints = Some(endpoints::merge(objects.values().flatten().flatten()));
        if *self.sender.borrow() != endpoints {
            self.sender.send_replace(endpoints);
        }
    }
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PoolSpec {
    selector: PoolSelector,
    target_ports: Vec<PoolPort>,
    app_protocol: Option<String>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PoolSelector {
    match_labels: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct PoolPort {
    number: u16,
}

struct Scope {
    client: Client,
    faults: Problems,
    namespace: String,
    target: KubeDiscovery,
}

impl Scope {
    async fn follow_service(&self, name: &str, out: &mut Publisher) {
        let api = Api::namespaced(self.client.clone(), &self.namespace);
        let filter =
            watcher::Config::default().labels(&format!("kubernetes.io/service-name={name}"));
        let port = self.target.port.clone();
        let reduce = move |slice: &_| endpoints::of_slice(slice, port.as_deref());
        let mut slices = Follower::new(api, filter, &self.target, &self.faults, reduce);
        loop {
            out.publish(slices.changed().await, "it has no EndpointSlice; does the Service exist?");
        }
    }

    fn pods(&self, labels: &BTreeMap<String, String>, ports: PodPorts) -> Follower<Pod, Listing> {
        let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let api = Api::namespaced(self.client.clone(), &self.namespace);
        let filter = watcher::Config::default().labels(&labels.join(","));
        Follower::new(api, filter, &self.target, &self.faults, move |pod| {
            endpoints::of_pod(pod, &ports)
        })
    }

    /// Follows the pool, and the pods that its current selector matches.
    async fn follow_pool(&self, name: &str, out: &mut Publisher) {
        let kind = GroupVersionKind::gvk("inference.networking.k8s.io", "v1", "InferencePool");
        let resource = ApiResource::from_gvk(&kind);
        let api = Api::namespaced_with(self.client.clone(), &self.namespace, &resource);
        let filter = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let mut pools =
            Follower::new(api, filter, &self.target, &self.faults, |pool: &DynamicObject| {
                let spec = PoolSpec::deserialize(&pool.data["spec"]).ok();
                spec.filter(|spec| !spec.selector.match_labels.is_empty())
            });
        let mut current = None;
        loop {
            let pods_changed = async {
                match &mut current {
                    Some((_, pods)) => Follower::changed(pods).await,
                    None => std::future::pending().await,
                }
            };
            let spec = tokio::select! {
                pools = pools.changed() => pools.values().flatten().next().cloned(),
                pods = pods_changed => {
                    out.publish(pods, "no pod matches its selector");
                    continue;
                }
            };
            match spec {
                Some(spec) if current.as_ref().is_some_and(|(known, _)| *known == spec) => {}
                // The old pods stay published until the new ones have been listed.
                Some(spec) => {
                    // No fault, since most servers that speak HTTP/2 speak HTTP/1.1 as well.
                    if let Some(protocol) = spec.app_protocol.as_ref().filter(|it| *it != "http") {
                        tracing::warn!(
                            "{} has appProtocol {protocol:?}, and warmroute reaches its pods over \
                             HTTP/1.1: a pod that does not speak it will be unhealthy",
                            self.target
                        );
                    }
                    let pods = self.pods(&spec.selector.match_labels, self.pool_ports(&spec));
                    current = Some((spec, pods));
                }
                None => {
                    current = None;
                    out.publish(
                        &BTreeMap::new(),
                        "it is absent, or lacks a selector or targetPorts",
                    );
                }
            }
        }
    }

    fn pool_ports(&self, spec: &PoolSpec) -> PodPorts {
        match &self.target.port {
            Some(port) => PodPorts::One(Some(port.clone())),
            None => PodPorts::Each(spec.target_ports.iter().map(|port| port.number).collect()),
        }
    }
}
