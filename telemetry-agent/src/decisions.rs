//! Where decision records go.

use std::io;
use std::path::Path;
use std::sync::Arc;

use warmroute_core::decision::DecisionRecord;

pub(crate) struct Decisions;

impl Decisions {
    pub(crate) fn open(_file: Option<&Path>) -> io::Result<Self> {
        Ok(Self)
    }

    pub(crate) fn record(&self, _gateway: &Arc<str>, _record: DecisionRecord) {}

    pub(crate) fn dropped(&self, _count: u64) {}

    pub(crate) async fn close(&self) {}
}
