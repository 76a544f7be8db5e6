//! TLS on both sides.

use std::net::IpAddr;
use std::path::Path;

use serde_json::{Value, json};

use super::extension;
use crate::{KeyPair, Trust, UpstreamTls};

const SOCKET: &str = "envoy.transport_sockets.tls";

/// Where Debian, Red Hat, SUSE and Alpine or macOS keep the system's certificates.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub(super) fn downstream(pair: &KeyPair) -> Value {
    let context = json!({ "common_tls_context": {
        "tls_certificates": [certificate(pair)],
        "alpn_protocols": ["h2", "http/1.1"],
    } });
    extension(SOCKET, "transport_sockets.tls.v3.DownstreamTlsContext", context)
}

pub(super) fn upstream(tls: &UpstreamTls, protocol: &str) -> Value {
    let trusted = match &tls.trust {
        Trust::System => json!({ "filename": system_bundle() }),
        Trust::Pem(pem) => json!({ "inline_string": pem }),
    };
    let mut context = json!({ "common_tls_context": {
        // As a client, Envoy stops at TLS 1.2 unless told otherwise.
        "tls_params": { "tls_maximum_protocol_version": "TLSv1_3" },
        "tls_certificates": Vec::from_iter(tls.identity.as_ref().map(certificate)),
        "validation_context": { "trusted_ca": trusted },
        "alpn_protocols": [protocol],
    } });
    if let Some(name) = &tls.server_name {
        let is_address = name.parse::<IpAddr>().is_ok();
        context["common_tls_context"]["validation_context"]["match_typed_subject_alt_names"] = json!([{
            "san_type": if is_address { "IP_ADDRESS" } else { "DNS" },
            "matcher": { "exact": name },
        }]);
        if !is_address {
            context["sni"] = name.as_str().into();
        }
    }
    extension(SOCKET, "transport_sockets.tls.v3.UpstreamTlsContext", context)
}

fn certificate(pair: &KeyPair) -> Value {
    json!({
        "certificate_chain": { "inline_string": pair.chain },
        "private_key": { "inline_string": pair.key },
    })
}

/// With no bundle on this machine, Envoy's error names the usual one.
fn system_bundle() -> String {
    std::env::var("SSL_CERT_FILE").unwrap_or_else(|_| {
        let found = SYSTEM_BUNDLES.into_iter().find(|path| Path::new(path).exists());
        found.unwrap_or(SYSTEM_BUNDLES[0]).to_owned()
    })
}
