//! Reads what routing needs from ext_proc messages.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use envoy_types::pb::envoy::service::ext_proc::v3::{HttpHeaders, ProcessingRequest};
use envoy_types::pb::google::protobuf::Value;
use envoy_types::pb::google::protobuf::value::Kind;
use warmroute_core::headers;
use warmroute_core::request::{Api, id_hash};
use warmroute_core::scan::classify;
use warmroute_core::settings::Settings;

use super::replies::BALANCER;
use crate::dns::canonical;

const SUBSET_NAMESPACE: &str = "envoy.lb.subset_hint";
const SUBSET: &str = "x-gateway-destination-endpoint-subset";
const SERVED: &str = "x-gateway-destination-endpoint-served";
const ATTRIBUTES: &str = "envoy.filters.http.ext_proc";
const MAX_ID_BYTES: usize = 128;

/// What a request's headers say.
#[derive(Default)]
pub(super) struct Head {
    pub(super) api: Option<Api>,
    /// A model named by a trusted header or by the path.
    pub(super) model: Option<String>,
    pub(super) lists_models: bool,
    /// Whether the path alone asks for a streamed reply.
    pub(super) streams: bool,
    /// The client's id for the request, or one made here.
    pub(super) request_id: String,
    pub(super) id_is_ours: bool,
    pub(super) session: Option<(u64, String)>,
    pub(super) subset: Option<Subset>,
}

impl Head {
    pub(super) fn read(
        head: &HttpHeaders,
        message: &ProcessingRequest,
        settings: &Settings,
    ) -> Self {
        let text = |name| header(head, name).map(String::from_utf8_lossy);
        let id =
            |id: &[u8]| String::from_utf8_lossy(&id[..id.len().min(MAX_ID_BYTES)]).into_owned();
        let target = text(":path").unwrap_or_default();
        let path = target.split('?').next().unwrap_or_default();
        let (api, named_by_path) = classify(path);
        let selected = text(headers::SELECTED_MODEL).filter(|_| settings.trust_selected_model);
        let request_id = header(head, headers::REQUEST_ID).map(id);
        Self {
            api,
            model: selected.as_deref().or(named_by_path).map(String::from),
            lists_models: path == "/v1/models" && header(head, ":method") == Some(b"GET"),
            streams: path.ends_with("/generate_stream"),
            id_is_ours: request_id.is_none(),
            request_id: request_id.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..))),
            session: header(head, &settings.session_header).map(|name| (id_hash(name), id(name))),
            subset: metadata(message, SUBSET_NAMESPACE, SUBSET).map(Subset::read),
        }
    }
}

/// The endpoints that a pick must stay within.
#[derive(Default)]
pub(super) struct Subset {
    endpoints: HashSet<String>,
    /// Hosts listed without a port, which stand for all their ports.
    hosts: HashSet<IpAddr>,
}

impl Subset {
    /// Takes a list or a comma-separated string. Anything else allows nothing.
    fn read(hint: &Value) -> Self {
        let items = match &hint.kind {
            Some(Kind::ListValue(list)) => &list.values[..],
            _ => std::slice::from_ref(hint),
        };
        let mut subset = Self::default();
        for item in items.iter().filter_map(as_text).flat_map(|text| text.split(',')).map(str::trim)
        {
            subset.endpoints.extend(endpoint(item));
            subset.hosts.extend(item.parse::<IpAddr>().map(|host| host.to_canonical()));
        }
        subset
    }

    pub(super) fn allows(&self, endpoint: &str) -> bool {
        let on_listed_host =
            || endpoint.parse().is_ok_and(|at: SocketAddr| self.hosts.contains(&at.ip()));
        self.endpoints.contains(endpoint) || (!self.hosts.is_empty() && on_listed_host())
    }
}

/// The replica that the gateway says it used, in the protocol's metadata or Envoy's attribute.
pub(super) fn served(message: &ProcessingRequest) -> Option<String> {
    let attribute = || message.attributes.get(ATTRIBUTES)?.fields.get("upstream.address");
    endpoint(as_text(metadata(message, BALANCER, SERVED).or_else(attribute)?)?)
}

pub(super) fn status(head: &HttpHeaders) -> Option<u16> {
    std::str::from_utf8(header(head, ":status")?).ok()?.parse().ok()
}

fn header<'a>(head: &'a HttpHeaders, name: &str) -> Option<&'a [u8]> {
    let all = &head.headers.as_ref()?.headers;
    let found = all.iter().find(|header| header.key.eq_ignore_ascii_case(name))?;
    [&found.raw_value, found.value.as_bytes()].into_iter().find(|value| !value.is_empty())
}

fn metadata<'a>(message: &'a ProcessingRequest, namespace: &str, key: &str) -> Option<&'a Value> {
    message.metadata_context.as_ref()?.filter_metadata.get(namespace)?.fields.get(key)
}

fn as_text(value: &Value) -> Option<&str> {
    match &value.kind {
        Some(Kind::StringValue(text)) => Some(text),
        _ => None,
    }
}

fn endpoint(text: &str) -> Option<String> {
    text.parse().ok().map(|address| canonical(address).to_string())
}
