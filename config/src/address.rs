//! Addresses as people write them, brought to one spelling.

use std::net::{IpAddr, Ipv6Addr};

use url::Host;

use crate::resolved::Source;
use crate::suggest::quote;

const FORM: &str = "expected [http[s]://]host[:port], such as `10.0.0.5:8000` or `[::1]:8000`";

/// What people leave on the end of a server's address. Requests keep their own path.
const API_PATHS: [&str; 3] = ["", "/v1", "/v1/chat/completions"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    /// Whether the scheme is https, when there is one.
    pub(crate) https: Option<bool>,
    /// A lower-case name, or an IP address in its shortest form.
    pub(crate) host: String,
    pub(crate) port: Option<u16>,
    /// The path and query as written.
    pub(crate) path: String,
}

impl Address {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let (https, rest) = match text.split_once("://") {
            Some((scheme, rest)) => (Some(is_https(scheme)?), rest),
            None => (None, text),
        };
        if rest.contains('@') {
            return Err("a user or password in an address is not sent; use `api_key_env`".into());
        }
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let wrong = |what: &str| format!("{} {what}; {FORM}", quote(authority));
        let (host, port) = match authority.rsplit_once(':') {
            _ if authority.parse::<Ipv6Addr>().is_ok() => (format!("[{authority}]"), None),
            Some((host, port)) if !authority.ends_with(']') => (host.to_owned(), Some(port)),
            _ => (authority.to_owned(), None),
        };
        let port = port.map(|port| {
            let number = port.trim_matches(['"', '\'']).parse().ok().filter(|&number| number > 0);
            number.ok_or_else(|| wrong("needs a port from 1 to 65535"))
        });
        let host = canonical_host(&host).ok_or_else(|| wrong("has no valid host"))?;
        Ok(Self { https, host, port: port.transpose()?, path: path.to_owned() })
    }

    /// Parses the address of an inference server, which has no path of its own.
    pub(crate) fn of_server(text: &str) -> Result<Self, String> {
        let mut address = Self::parse(text)?;
        if address.path.contains(['?', '#']) {
            return Err(format!("an address cannot have a query; {FORM}"));
        }
        if !API_PATHS.contains(&address.path.trim_end_matches('/')) {
            let path = quote(&address.path);
            return Err(format!(
                "the path {path} cannot be added to requests; only `/v1` is accepted"
            ));
        }
        // A server's own `--host 0.0.0.0` is often copied, and means this machine when dialled.
        match address.host.as_str() {
            "0.0.0.0" => address.host = "127.0.0.1".into(),
            "::" => address.host = "::1".into(),
            _ => {}
        }
        address.path.clear();
        Ok(address)
    }

    pub(crate) fn source(&self, https: bool) -> Source {
        let port = self.port.unwrap_or(if https { 443 } else { 80 });
        Source::Host { host: self.host.clone(), port }
    }

    /// The URL, with `https` deciding the scheme when none was written.
    pub(crate) fn url(&self, https: bool) -> String {
        let https = self.https.unwrap_or(https);
        format!("http{}://{}{}", if https { "s" } else { "" }, self.source(https), self.path)
    }
}

pub(crate) fn is_https(scheme: &str) -> Result<bool, String> {
    match scheme.to_ascii_lowercase().as_str() {
        "http" => Ok(false),
        "https" => Ok(true),
        _ => Err(format!("unknown scheme {}; accepted: http, https", quote(scheme))),
    }
}

fn canonical_host(text: &str) -> Option<String> {
    match Host::parse(text).ok()? {
        // URLs allow `10.0` and `010.0.0.1`. In a config they are cut off or ambiguous.
        Host::Ipv4(ip) => (ip.to_string() == text).then(|| text.to_owned()),
        Host::Ipv6(ip) => Some(IpAddr::V6(ip).to_canonical().to_string()),
        Host::Domain(name) => {
            let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
            let mut labels = name.strip_suffix('.').unwrap_or(&name).split('.');
            labels.all(|label| !label.is_empty() && label.chars().all(allowed)).then_some(name)
        }
    }
}
