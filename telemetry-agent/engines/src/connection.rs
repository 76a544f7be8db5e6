//! How to call one server, with its token and TLS settings.

use std::net::{IpAddr, SocketAddr};

use warmroute_config::{ClientTls, Secret};

use crate::error::ScrapeError;
use crate::http::Access;

/// A client that is tied to one server's address.
#[derive(Clone)]
pub struct Connection {
    /// It carries the token, trusts the server's CA, takes no proxy and sets no time limit.
    pub client: reqwest::Client,
    /// Without a trailing slash.
    pub base_url: String,
}

impl Connection {
    /// Reaches `host` at `address`. It fails if the token or the TLS files cannot be used.
    pub fn new(
        host: &str,
        address: SocketAddr,
        token: Option<Secret>,
        tls: Option<ClientTls>,
    ) -> Result<Self, ScrapeError> {
        let Origin { host, base_url } = Origin::of(Some(host), address, tls.as_ref());
        let client = Access { token, tls, pinned: Some((host, address)) }.client()?;
        Ok(Self { client, base_url })
    }
}

/// How URLs spell a server.
pub(crate) struct Origin {
    pub(crate) host: String,
    pub(crate) base_url: String,
}

impl Origin {
    /// The name in its certificate outranks the name that it was found by.
    pub(crate) fn of(host: Option<&str>, address: SocketAddr, tls: Option<&ClientTls>) -> Self {
        let server_name = tls.and_then(|tls| tls.server_name.as_deref());
        let name = server_name.or(host).filter(|name| name.parse::<IpAddr>().is_err());
        let host = match (name, address.ip()) {
            (Some(name), _) => name.to_ascii_lowercase(),
            (None, IpAddr::V4(ip)) => ip.to_string(),
            (None, IpAddr::V6(ip)) => format!("[{ip}]"),
        };
        let scheme = if tls.is_some() { "https" } else { "http" };
        Self { base_url: format!("{scheme}://{host}:{}", address.port()), host }
    }
}
