//! The agent's latest word. A note in the ring tells readers when to decode it again.

use prost::Message;
use warmroute_core::Millis;

use super::{key, take_u64};
use crate::host::{Cas, Host};

pub(crate) const FLEET: &str = key!("fleet");
pub(crate) const OBSERVATIONS: &str = key!("observations");

pub(crate) struct Snapshot<M> {
    pub(crate) received_at: Millis,
    /// The tag of the configuration under which it was received.
    pub(crate) config: u64,
    pub(crate) message: M,
}

impl<M: Message + Default> Snapshot<M> {
    pub(crate) fn load(host: &dyn Host, key: &str) -> Option<Self> {
        let value = host.shared(key)?.value;
        let mut bytes = value.as_slice();
        let (received_at, config) = (take_u64(&mut bytes)?, take_u64(&mut bytes)?);
        Some(Self { received_at, config, message: M::decode(bytes).ok()? })
    }

    pub(crate) fn store(&self, host: &dyn Host, key: &str) -> bool {
        let mut value = [self.received_at, self.config].map(u64::to_le_bytes).concat();
        self.message.encode(&mut value).is_ok() && host.set_shared(key, &value, Cas::ANY)
    }
}
