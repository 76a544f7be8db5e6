//! Keeps a whole, current copy of the objects that match a filter.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};
use warmroute_problems::Problems;

use crate::faults::{Activity, explain};

/// How long the server keeps one watch open.
pub(crate) const WATCH_SECONDS: u32 = 60;

/// A watch resumes without an event. Any call that fails does so sooner than this.
const QUIET: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 30);

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// Holds what `reduce` keeps of each object, since whole pods are large.
pub(crate) struct Follower<K, T> {
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    reduce: Box<dyn Fn(&K) -> T + Send>,
    current: BTreeMap<String, T>,
    /// A listing in progress. It replaces `current` only when it is complete.
    listing: BTreeMap<String, T>,
    retry: Duration,
    retry_at: Instant,
    activity: Activity,
}

impl<K, T> Follower<K, T>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    pub(crate) fn new(
        api: Api<K>,
        filter: watcher::Config,
        what: &impl std::fmt::Display,
        faults: &Problems,
        reduce: impl Fn(&K) -> T + Send + 'static,
    ) -> Self {
        Self {
            events: watcher::watcher(api, filter.timeout(WATCH_SECONDS)).boxed(),
            reduce: Box::new(reduce),
            current: BTreeMap::new(),
            listing: BTreeMap::new(),
            retry: FIRST_RETRY,
            retry_at: Instant::now(),
            activity: Activity::new(format!("watch {what}"), faults),
        }
    }

    /// Waits for the next change and gives every object by name. It waits through any outage, and
    /// loses nothing if it is cancelled.
    pub(crate) async fn changed(&mut self) -> &BTreeMap<String, T> {
        loop {
            tokio::time::sleep_until(self.retry_at).await;
            let event = match timeout(QUIET, self.events.next()).await {
                Ok(Some(event)) => event,
                Ok(None) => return std::future::pending().await,
                Err(_) => {
                    self.recovered();
                    continue;
                }
            };
            match event {
                Ok(Event::Init) => self.listing.clear(),
                Ok(Event::InitApply(object)) => {
                    self.listing.insert(object.name_any(), (self.reduce)(&object));
                }
                Ok(Event::InitDone) => {
                    self.current = std::mem::take(&mut self.listing);
                    break;
                }
                Ok(Event::Apply(object)) => {
                    self.current.insert(object.name_any(), (self.reduce)(&object));
                    break;
                }
                Ok(Event::Delete(object)) => {
                    self.current.remove(&object.name_any());
                    break;
                }
                Err(error) => self.failed(&error),
            }
        }
        self.recovered();
        &self.current
    }

    fn recovered(&mut self) {
        self.retry = FIRST_RETRY;
        self.activity.succeeded();
    }

    fn failed(&mut self, error: &watcher::Error) {
        use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
        self.retry_at = Instant::now() + self.retry;
        self.retry = (self.retry * 2).min(LONGEST_RETRY);
        let cause = match error {
            // The server has dropped old history, and the watcher lists again.
            WatchError(status) if status.code == 410 => return,
            InitialListFailed(cause) | WatchStartFailed(cause) | WatchFailed(cause) => {
                explain(cause)
            }
            other => other.to_string(),
        };
        self.activity.failed(format!("{cause}; keeping the last known replicas"));
    }
}
