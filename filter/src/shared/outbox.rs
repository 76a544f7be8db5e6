//! Carries decision records from every VM to the one that holds the stream. A shared queue would
//! grow without limit while the agent is away; this drops what does not fit, and counts it.

use super::{key, take_u64};
use crate::host;

const KEY: &str = key!("outbox");
const MAX_SHARED_BYTES: usize = 1 << 20;
const MAX_BATCH_BYTES: usize = MAX_SHARED_BYTES / 2;

pub(super) fn create_key() {
    super::create(KEY);
}

/// Records as a part of a gateway message, and the number dropped before them.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) encoded: Vec<u8>,
    pub(crate) dropped: u64,
    records: u32,
}

impl Batch {
    /// Adds a record, and says how many were dropped instead.
    pub(crate) fn push(&mut self, record: &[u8]) -> u32 {
        if self.encoded.len() + record.len() > MAX_BATCH_BYTES {
            self.dropped += 1;
            return 1;
        }
        warmroute_wire::append_record(&mut self.encoded, record);
        self.records += 1;
        0
    }

    /// Moves the batch to shared data, and says how many records were dropped instead. If another VM
    /// is writing, the batch stays for the next tick.
    pub(crate) fn post(&mut self) -> u32 {
        if self.records == 0 && self.dropped == 0 {
            return 0;
        }
        let Some((waiting, cas)) = Self::load() else { return 0 };
        let fits = waiting.encoded.len() + self.encoded.len() <= MAX_SHARED_BYTES;
        let (added, lost) =
            if fits { (self.encoded.as_slice(), 0) } else { (&[][..], self.records) };
        let dropped = waiting.dropped.saturating_add(self.dropped + u64::from(lost));
        if !host::set_shared(
            KEY,
            &[&dropped.to_le_bytes(), &waiting.encoded[..], added].concat(),
            cas,
        ) {
            return 0;
        }
        self.encoded.clear();
        (self.dropped, self.records) = (0, 0);
        lost
    }

    /// Takes all that the other VMs have posted, and this batch with it.
    pub(crate) fn collect(&mut self) -> Self {
        let posted = Self::load().filter(|(waiting, cas)| {
            (!waiting.encoded.is_empty() || waiting.dropped > 0)
                && host::set_shared(KEY, &[0], *cas)
        });
        let mut all = posted.map(|(waiting, _)| waiting).unwrap_or_default();
        if !warmroute_wire::holds_only_records(&all.encoded) {
            all = Self::default();
        }
        all.encoded.append(&mut self.encoded);
        all.dropped = all.dropped.saturating_add(self.dropped);
        (self.dropped, self.records) = (0, 0);
        all
    }

    fn load() -> Option<(Self, host::Cas)> {
        let (mut encoded, cas) = host::shared(KEY)?;
        let dropped = take_u64(&mut encoded.as_slice()).unwrap_or(0);
        encoded.drain(..encoded.len().min(size_of::<u64>()));
        Some((Self { encoded, dropped, records: 0 }, cas))
    }
}
