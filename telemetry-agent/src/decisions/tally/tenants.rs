//! Requests and tokens by tenant.

use std::collections::BTreeMap;

use warmroute_core::admission::Admission;
use warmroute_core::decision::DecisionRecord;

use super::{Outcomes, Tokens};

/// How many tenants that only a header names get series of their own.
const MAX_UNLISTED: usize = 100;
const MAX_NAME_BYTES: usize = 128;
const OTHERS: &str = "(other)";

#[derive(Clone, Debug, Default)]
pub(crate) struct TenantTally {
    pub(crate) outcomes: Outcomes,
    pub(crate) tokens: Tokens,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tenants {
    pub(crate) by_name: BTreeMap<String, TenantTally>,
    /// How many names there may be, besides [`OTHERS`].
    room: usize,
}

impl Tenants {
    pub(super) fn follow(&mut self, admission: &Admission) {
        let unlisted = if admission.trust_tenant_headers { MAX_UNLISTED } else { 0 };
        let mut old = std::mem::take(&mut self.by_name);
        for name in admission.tenants.iter().map(|tenant| &tenant.name) {
            self.by_name.insert(name.clone(), old.remove(name).unwrap_or_default());
        }
        self.by_name.extend(old.remove_entry(OTHERS));
        self.by_name.extend(old.into_iter().take(unlisted));
        self.room = admission.tenants.len() + unlisted;
    }

    pub(super) fn add(&mut self, record: &DecisionRecord) {
        let Some(name) = record.tenant.as_deref() else { return };
        let named = self.by_name.len() - usize::from(self.by_name.contains_key(OTHERS));
        let fits = named < self.room && name.len() <= MAX_NAME_BYTES;
        let label = if fits || self.by_name.contains_key(name) { name } else { OTHERS };
        let tenant = self.by_name.entry(label.to_owned()).or_default();
        tenant.outcomes.add(record);
        tenant.tokens.add(record);
    }
}

#[cfg(test)]
mod tests {
    use warmroute_core::admission::Tenant;

    use super::*;

    #[test]
    fn headers_name_a_bounded_number_of_tenants_and_never_crowd_out_a_listed_one() {
        let mut admission = Admission::default();
        admission.tenants.push(Tenant::new("listed"));
        for (trusted, series) in [(false, 2), (true, 2 + MAX_UNLISTED)] {
            admission.trust_tenant_headers = trusted;
            let mut tenants = Tenants::default();
            tenants.follow(&admission);
            for name in (0..500).map(|n| n.to_string()).chain(["listed".to_owned()]) {
                tenants.add(&DecisionRecord { tenant: Some(name), ..DecisionRecord::default() });
            }
            tenants.follow(&admission);
            let requests =
                |tenant: &TenantTally| tenant.outcomes.each().map(|(_, n)| n).sum::<u64>();
            assert_eq!(tenants.by_name.len(), series);
            assert_eq!(tenants.by_name.values().map(requests).sum::<u64>(), 501);
            assert_eq!(requests(&tenants.by_name["listed"]), 1);
        }
    }
}
