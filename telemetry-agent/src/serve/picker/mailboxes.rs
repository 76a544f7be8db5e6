//! Carries the router's decisions to the calls that wait for them. Any call's event can free
//! another's request.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::oneshot;
use warmroute_core::exchange::Dispatch;

use crate::lock;

#[derive(Default)]
pub(super) struct Mailboxes {
    last_id: AtomicU64,
    open: Mutex<HashMap<u64, oneshot::Sender<Dispatch>>>,
}

impl Mailboxes {
    pub(super) fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn open(&self, id: u64) -> oneshot::Receiver<Dispatch> {
        let (sender, receiver) = oneshot::channel();
        lock(&self.open).insert(id, sender);
        receiver
    }

    pub(super) fn close(&self, id: u64) {
        lock(&self.open).remove(&id);
    }

    /// A call keeps its mailbox until it has withdrawn its request, so this always arrives.
    pub(super) fn post(&self, dispatch: Dispatch) {
        if let Some(sender) = lock(&self.open).remove(&dispatch.id()) {
            let _ = sender.send(dispatch);
        }
    }
}
