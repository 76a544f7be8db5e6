//! Which addresses an EndpointSlice or a pod stands for.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;

/// The Inference Extension's name for the annotation, and llm-d's.
const ACTIVE_PORTS: [&str; 2] =
    ["inference.networking.k8s.io/active-ports", "llm-d.ai/active-ports"];

/// A replica that Kubernetes lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Where it serves.
    pub addr: SocketAddr,
    /// Whether its pod is terminating: it should finish what it has and get nothing new.
    pub draining: bool,
}

/// An endpoint, and the pod behind it where that is known.
#[derive(Clone, Debug)]
pub(crate) struct Listed {
    endpoint: Endpoint,
    pod: Option<String>,
}

/// What one object lists, or why its port cannot be told.
pub(crate) type Listing = Result<Vec<Listed>, String>;

/// A TCP port that an object declares, with its name or `""`.
type Declared<'a> = (&'a str, u16);

fn declared<'a>(
    name: &'a Option<String>,
    number: i32,
    protocol: &Option<String>,
) -> Option<Declared<'a>> {
    let tcp = protocol.as_deref().is_none_or(|protocol| protocol == "TCP");
    Some((name.as_deref().unwrap_or_default(), number.try_into().ok()?)).filter(|_| tcp)
}

fn list_ports(declared: &[Declared<'_>]) -> String {
    let show = |(name, number): &Declared<'_>| format!("{name} {number}").trim().to_owned();
    format!("[{}]", declared.iter().map(show).collect::<Vec<_>>().join(", "))
}

/// The port that `wanted` names. A pod may listen on a number that it does not declare.
fn choose_port(declared: &[Declared<'_>], wanted: Option<&str>) -> Result<u16, String> {
    let found = match (wanted, declared) {
        (None, [(_, only)]) => Some(*only),
        (None, _) => None,
        (Some(wanted), _) => wanted.parse().ok().or_else(|| {
            declared.iter().find(|(name, _)| *name == wanted).map(|&(_, number)| number)
        }),
    };
    found.ok_or_else(|| {
        format!("set `discovery.port` to the serving port; declared: {}", list_ports(declared))
    })
}

pub(crate) fn of_slice(slice: &EndpointSlice, wanted: Option<&str>) -> Listing {
    if slice.endpoints.is_empty() {
        return Ok(Vec::new());
    }
    let ports: Vec<_> = (slice.ports.iter().flatten())
        .filter_map(|port| declared(&port.name, port.port?, &port.protocol))
        .collect();
    let port = choose_port(&ports, wanted)?;
    if !ports.is_empty() && ports.iter().all(|&(_, number)| number != port) {
        let ports = list_ports(&ports);
        return Err(format!("`discovery.port` is a Service's targetPort or its name: {ports}"));
    }
    let listed = slice.endpoints.iter().filter_map(|endpoint| {
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        let draining = conditions.terminating == Some(true);
        // Further addresses lead to the same pod, and a slice of host names has none that parse.
        let ip: IpAddr = endpoint.addresses.first()?.parse().ok()?;
        (draining || conditions.ready != Some(false)).then(|| Listed {
            endpoint: Endpoint { addr: SocketAddr::new(ip.to_canonical(), port), draining },
            pod: endpoint.target_ref.as_ref().and_then(|target| target.name.clone()),
        })
    });
    Ok(listed.collect())
}

/// The ports of a pod to route to.
pub(crate) enum PodPorts {
    /// This number or name, or else the only one.
    One(Option<String>),
    /// Each of these is a replica, unless the pod says that it is not active.
    Each(Vec<u16>),
}

pub(crate) fn of_pod(pod: &Pod, ports: &PodPorts) -> Listing {
    let Some((ip, draining)) = serving(pod) else { return Ok(Vec::new()) };
    let ports = match ports {
        PodPorts::Each(numbers) => active_ports(pod, numbers),
        PodPorts::One(wanted) => {
            // A sidecar that outlives start-up is listed among the init containers.
            let containers = (pod.spec.iter()).flat_map(|spec| {
                spec.containers.iter().chain(spec.init_containers.iter().flatten())
            });
            let ports: Vec<_> = (containers.flat_map(|container| container.ports.iter().flatten()))
                .filter_map(|port| declared(&port.name, port.container_port, &port.protocol))
                .collect();
            vec![choose_port(&ports, wanted.as_deref())?]
        }
    };
    let endpoint = |port| Endpoint { addr: SocketAddr::new(ip, port), draining };
    Ok(ports.into_iter().map(|port| Listed { endpoint: endpoint(port), pod: None }).collect())
}

/// The `ports` that the pod serves: all, unless it has an annotation that lists them.
fn active_ports(pod: &Pod, ports: &[u16]) -> Vec<u16> {
    let Some(list) = ACTIVE_PORTS.iter().find_map(|key| pod.annotations().get(*key)) else {
        return ports.to_vec();
    };
    let is_listed = |port: &u16| list.split(',').any(|item| item.trim().parse() == Ok(*port));
    ports.iter().copied().filter(is_listed).collect()
}

/// A ready or terminating pod's address, and whether it is terminating.
fn serving(pod: &Pod) -> Option<(IpAddr, bool)> {
    let status = pod.status.as_ref()?;
    // A finished pod keeps an address that may be another's by now.
    if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
        return None;
    }
    let ip: IpAddr = status.pod_ip.as_ref()?.parse().ok()?;
    let draining = pod.metadata.deletion_timestamp.is_some();
    let ready =
        status.conditions.iter().flatten().any(|c| c.type_ == "Ready" && c.status == "True");
    (ready || draining).then_some((ip.to_canonical(), draining))
}

/// One endpoint per replica, in address order.
pub(crate) fn merge<'a>(listed: impl Iterator<Item = &'a Listed> + Clone) -> Vec<Endpoint> {
    // A dual-stack Service lists each pod twice, and a pod has one cache and one load.
    let with_ipv4: HashSet<_> = (listed.clone())
        .filter(|it| it.endpoint.addr.is_ipv4())
        .filter_map(|it| it.pod.as_deref())
        .collect();
    let is_second = |it: &Listed| {
        it.endpoint.addr.is_ipv6() && it.pod.as_deref().is_some_and(|pod| with_ipv4.contains(pod))
    };
    let mut draining = BTreeMap::new();
    for Listed { endpoint, .. } in listed.filter(|it| !is_second(it)) {
        // A new pod can take the address of one that is still listed as terminating.
        *draining.entry(endpoint.addr).or_insert(true) &= endpoint.draining;
    }
    draining.into_iter().map(|(addr, draining)| Endpoint { addr, draining }).collect()
}
