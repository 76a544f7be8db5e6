//! Why a scrape failed, and what that says about the replica.

use warmroute_core::observation::Health;

/// The kind of a failure. Its wording can differ between polls, so compare this to report once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Nothing listens at the address.
    Refused,
    /// The connection could not be made, or broke before a reply.
    Unreachable,
    /// The TLS handshake failed, or its files could not be read.
    Tls,
    /// No whole reply came in time.
    Timeout,
    /// The replica wants a token that it was not given.
    Unauthorized,
    /// The reply had an unexpected status.
    Status,
    /// The reply was over the size limit.
    TooLarge,
    /// The reply was cut short, or was not telemetry.
    Malformed,
    /// The replica says that it cannot serve.
    NotReady,
}

impl Fault {
    fn fix(self) -> &'static str {
        match self {
            Self::Refused => "start the engine, or correct its address and port",
            Self::Unreachable => "check the network path, and whether the port expects HTTPS",
            Self::Tls => "check the ref's CA file, server name and client certificate",
            Self::Timeout => {
                "the engine is overloaded or frozen, or the agent is short of CPU: check the load on both"
            }
            Self::Unauthorized => "give the ref the engine's API key",
            Self::Status => "check the engine's log, and the ref's `metrics_url` if it has one",
            Self::TooLarge | Self::Malformed => {
                "point `metrics_url` at the engine's own metrics, or set `engine: \
                 openai-compatible` if it has none"
            }
            Self::NotReady => "wait for the model to load, or check the engine's log",
        }
    }
}

/// A failed scrape. It never quotes a reply or a credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct ScrapeError {
    /// Its kind.
    pub fault: Fault,
    /// What happened.
    pub cause: String,
    /// What most likely mends it.
    pub fix: &'static str,
    /// What it says about the replica. One that still answers its health check is only busy.
    pub health: Health,
}

impl ScrapeError {
    pub(crate) fn new(fault: Fault, cause: impl Into<String>) -> Self {
        Self { fault, cause: cause.into(), fix: fault.fix(), health: Health::Unknown }
    }

    pub(crate) fn with_health(self, health: Health) -> Self {
        Self { health, ..self }
    }

    pub(crate) fn with_fix(self, fix: &'static str) -> Self {
        Self { fix, ..self }
    }

    /// Whether no reply began to arrive, or none ended.
    pub(crate) fn is_silence(&self) -> bool {
        matches!(self.fault, Fault::Refused | Fault::Unreachable | Fault::Tls | Fault::Timeout)
    }
}
