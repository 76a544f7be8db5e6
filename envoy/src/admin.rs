//! A client for Envoy's admin listener.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::{Method, Request};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;

use crate::Error;

/// Envoy answers on the thread that also compiles a new module.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Admin {
    address: SocketAddr,
    client: Client<HttpConnector, String>,
}

/// Some of Envoy's stats, by name.
pub(crate) struct Stats(HashMap<String, String>);

impl Stats {
    pub(crate) fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |value| value.trim_matches('"'))
    }

    /// Envoy omits a stat until something has made it, so one that is absent counts as 0.
    pub(crate) fn number(&self, name: &str) -> u64 {
        self.text(name).parse().unwrap_or(0)
    }
}

impl Admin {
    pub(crate) fn new(mut address: SocketAddr) -> Self {
        if address.ip().is_unspecified() {
            let ip = if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            };
            address.set_ip(ip);
        }
        Self { address, client: Client::builder(TokioExecutor::new()).build_http() }
    }

    /// The stats whose names start with `prefix`.
    pub(crate) async fn stats(&self, prefix: &str) -> Result<Stats, Error> {
        self.query(&format!("filter=%5E{prefix}")).await
    }

    /// The version of each thing that Envoy has read from a watched file.
    pub(crate) async fn versions(&self) -> Result<Stats, Error> {
        self.query("type=TextReadouts").await
    }

    async fn query(&self, query: &str) -> Result<Stats, Error> {
        let text = self.call(Method::GET, &format!("/stats?{query}")).await?;
        let pairs = text.lines().filter_map(|line| line.split_once(": "));
        Ok(Stats(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()))
    }

    /// Whether the workers have started.
    pub(crate) async fn is_ready(&self) -> bool {
        self.call(Method::GET, "/ready").await.is_ok()
    }

    pub(crate) async fn post(&self, path: &str) -> Result<(), Error> {
        self.call(Method::POST, path).await.map(drop)
    }

    async fn call(&self, method: Method, path: &str) -> Result<String, Error> {
        let exchange = async {
            let uri = format!("http://{}{path}", self.address);
            let request = Request::builder().method(method).uri(uri).body(String::new())?;
            let response = self.client.request(request).await?;
            if !response.status().is_success() {
                return Err(format!("status {}", response.status()).into());
            }
            let body = response.into_body().collect().await?.to_bytes();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(String::from_utf8_lossy(&body).into())
        };
        let outcome =
            tokio::time::timeout(PATIENCE, exchange).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|error| Error::Admin(format!("{}{path}: {error}", self.address)))
    }
}
