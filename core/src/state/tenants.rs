//! What each tenant has in flight, and how much service it has had lately.

use hashbrown::HashMap;

use crate::Millis;

/// Tenants beyond this many are counted as one with the requests that name none.
const MAX_TENANTS: usize = 1_024;
/// Service fades over this time, which bounds how long a newcomer has the fleet to itself.
const FADE_MS: f64 = 10_000.0;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Account {
    pub(crate) requests: u32,
    /// Uncached and generated tokens.
    pub(crate) service: f64,
}

/// By the hash of each name.
#[derive(Debug, Default)]
pub(crate) struct Tenants(HashMap<u64, Account>);

impl Tenants {
    /// The key under which `tenant` is counted.
    pub(crate) fn key(&self, tenant: u64) -> u64 {
        if self.0.len() < MAX_TENANTS || self.0.contains_key(&tenant) { tenant } else { 0 }
    }

    pub(crate) fn get(&self, key: u64) -> Account {
        self.0.get(&key).copied().unwrap_or_default()
    }

    pub(crate) fn account(&mut self, key: u64) -> &mut Account {
        self.0.entry(key).or_default()
    }

    pub(crate) fn fade(&mut self, step: Millis) {
        let kept = 1.0 / (1.0 + step as f64 / FADE_MS);
        self.0.values_mut().for_each(|account| account.service *= kept);
        self.0.retain(|_, account| account.requests > 0 || account.service >= 1.0);
    }
}
