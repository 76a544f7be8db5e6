//! What a host tells an [`Exchange`](super::Exchange), and what it is told to do.

use super::{Answer, HeldBytes, Rename};
use crate::request::Usage;

/// What the host is to do with a request that has stopped waiting.
#[derive(Debug)]
pub enum Action {
    /// Send it on, with the headers of [`route`](super::Exchange::route) if it has one. Its body counts as held
    /// until the value is dropped.
    Forward(HeldBytes),
    /// Answer it, and end it. A host that cannot answer may forward it instead.
    Answer(Answer),
}

/// A response's headers, and what the host knows of how they came.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Response<'a> {
    /// The last replica that the host tried.
    pub endpoint: Option<&'a str>,
    /// The HTTP status.
    pub status: u16,
    /// Whether the host made it up, having had none from a replica.
    pub from_host: bool,
    /// Whether the host tried another replica first, unknown to the exchange. If not, a response
    /// from elsewhere than the pick means that the host could not follow it.
    pub was_retried: bool,
}

impl<'a> Response<'a> {
    /// A replica's response to the only try.
    pub fn new(endpoint: Option<&'a str>, status: u16) -> Self {
        Self { endpoint, status, from_host: false, was_retried: false }
    }
}

/// Why a request is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// All of the response has passed.
    Complete,
    /// The client closed its stream.
    ClientLeft,
    /// The connection to the replica broke, or timed out.
    Cut,
    /// It is one of those two, and the host cannot tell which.
    Unknown,
}

/// What the host is to do once it has stopped reading a request.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Read {
    /// Whether the pick is to be made before the body has ended, since the rest cannot change it.
    pub is_early: bool,
    /// An edit to make before the request is sent.
    pub rename: Option<Rename>,
}

/// Something that a reply has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyEvent {
    /// The first event with output came, so prefill is over.
    FirstToken,
    /// An error came inside the reply, and stands for this status.
    Error(u16),
    /// The reply is stored under this [`id_hash`](crate::request::id_hash), and later requests may
    /// continue it.
    Stored(u64),
    /// Its token counts, from a host that reads replies itself.
    Usage(Usage),
}
