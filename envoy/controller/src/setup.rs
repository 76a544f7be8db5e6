//! What is fixed for the life of a gateway, as the config is not.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use warmroute_config::{Config, Source};
use warmroute_core::fleet::Role;
use warmroute_envoy::Module;

use crate::HostPort;

/// A gateway's name and addresses.
pub struct Setup {
    /// Its name in `status`.
    pub node: String,
    /// Where clients connect.
    pub listen: SocketAddr,
    /// Envoy's admin listener.
    pub envoy_admin: SocketAddr,
    /// The agents, in the order that they are tried.
    pub agents: Vec<HostPort>,
    /// Whether the agent runs in this process.
    pub owns_agent: bool,
}

impl Setup {
    /// Warns of what is allowed but risky, whichever command sets the gateway up.
    pub(crate) fn warn_of_risks(&self, config: &Config) {
        if !self.envoy_admin.ip().to_canonical().is_loopback() {
            tracing::warn!("anyone who reaches --envoy-admin can read tokens and stop Envoy");
        }
        // Without an agent of its own, it may serve from the listed refs with no roles reported.
        for model in config.models.iter().filter(|model| model.prefill_sidecar && !self.owns_agent)
        {
            let is_listed = model.backends.iter().any(|b| matches!(b.source, Source::Host { .. }));
            if is_listed && !model.backends.iter().any(|b| b.role == Some(Role::Prefill)) {
                tracing::warn!(
                    "model {:?} has no ref with `role: prefill`, so Envoy may fail open to any of them",
                    model.name
                );
            }
        }
    }
}

/// Where the filter's module comes from.
pub enum FilterSource {
    /// The module inside the binary.
    BuiltIn(&'static [u8]),
    /// A file. Replacing it swaps the filter of a running gateway.
    File(PathBuf),
}

impl FilterSource {
    pub(crate) fn load(&self) -> anyhow::Result<Module> {
        match self {
            Self::BuiltIn(bytes) => Module::new(bytes).context("the built-in filter"),
            Self::File(file) => {
                let name = file.display();
                let bytes = std::fs::read(file).with_context(|| format!("cannot read {name}"))?;
                Module::new(&bytes).with_context(|| name.to_string())
            }
        }
    }

    pub(crate) fn file(&self) -> Option<PathBuf> {
        match self {
            Self::BuiltIn(_) => None,
            Self::File(file) => Some(file.clone()),
        }
    }
}
