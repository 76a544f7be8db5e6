//! Decides which VM holds the stream to the agent. Not every host offers a singleton service.

use warmroute_core::{Millis, elapsed};

use super::{key, take_u64};
use crate::host::{Cas, Host};

pub(super) const KEY: &str = key!("lease");
const CHECK_EVERY: Millis = 250;
const EXPIRES_AFTER: Millis = 1_500;

#[derive(Clone, Copy)]
struct Claim {
    holder: u64,
    config: u64,
    configured_at: Millis,
    renewed_at: Millis,
}

impl Claim {
    fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut next = || take_u64(&mut bytes);
        Some(Self { holder: next()?, config: next()?, configured_at: next()?, renewed_at: next()? })
    }

    fn store(self, host: &dyn Host, cas: Cas) -> bool {
        let words = [self.holder, self.config, self.configured_at, self.renewed_at];
        host.set_shared(KEY, words.map(u64::to_le_bytes).as_flattened(), cas)
    }
}

pub(crate) struct Lease {
    ours: Claim,
    checked_at: Option<Millis>,
    held: bool,
}

impl Lease {
    pub(crate) fn new(holder: u64, config: u64, now: Millis) -> Self {
        Self {
            ours: Claim { holder, config, configured_at: now, renewed_at: 0 },
            checked_at: None,
            held: false,
        }
    }

    /// Renews or takes the lease when it can, and says whether we hold it.
    pub(crate) fn hold(&mut self, host: &dyn Host, now: Millis) -> bool {
        if self.checked_at.is_some_and(|at| elapsed(at, now) < CHECK_EVERY) {
            return self.held;
        }
        self.checked_at = Some(now);
        let ours = Claim { renewed_at: now, ..self.ours };
        let yields = |claim: Claim| {
            // A swapped-out VM lives as long as its streams do, but must not speak for the gateway.
            let superseded =
                claim.config != ours.config && claim.configured_at < ours.configured_at;
            claim.holder == ours.holder
                || superseded
                || elapsed(claim.renewed_at, now) > EXPIRES_AFTER
        };
        self.held = match host.shared(KEY) {
            Some(lease) if Claim::decode(&lease.value).is_none_or(yields) => {
                ours.store(host, lease.cas)
            }
            _ => false,
        };
        self.held
    }

    pub(crate) fn release(&mut self, host: &dyn Host) {
        if let Some(lease) = host.shared(KEY)
            && Claim::decode(&lease.value).is_some_and(|claim| claim.holder == self.ours.holder)
        {
            host.set_shared(KEY, &[0], lease.cas);
        }
        self.held = false;
    }
}
