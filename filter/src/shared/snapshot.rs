//! The agent's latest word. A note in the ring tells readers when to decode it again.

use prost::Message;
use warmroute_core::Millis;

use super::{key, take_u64};

pub(crate) const FLEET: &str = key!("fleet");
pub(crate) const OBSERVATIONS: &str = key!("observations");

pub(crate) struct Snapshot<M> {
    pub(crate) received_at: Millis,
    /// The tag of the configuration under which it was received.
    pub(crate) config: u64,
    pub(crate) message: M,
}

impl<M: Message + Default> Snapshot<M> {
    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let (received_at, config) = (take_u64(&mut bytes)?, take_u64(&mut bytes)?);
        Some(Self { received_at, config, message: M::decode(bytes).ok()? })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut value = [self.received_at, self.config].map(u64::to_le_bytes).concat();
        // A vector always has room.
        let _ = self.message.encode(&mut value);
        value
    }
}
