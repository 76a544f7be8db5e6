//! Waiting on conditions. The deadline is long because the machine may be busy.

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub(super) const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(25);

/// Polls until `check` gives a value.
pub async fn until_some<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        tokio::time::sleep(POLL).await;
    }
}

/// Polls until `check` holds.
pub async fn until(what: &str, mut check: impl AsyncFnMut() -> bool) {
    until_some(what, async || check().await.then_some(())).await;
}

/// Polls until `read` gives `expected`. A failure shows the last value.
pub async fn until_eq<T: PartialEq + Debug>(
    what: &str,
    expected: T,
    mut read: impl AsyncFnMut() -> T,
) {
    let start = Instant::now();
    until(what, async || {
        let late = start.elapsed() + POLL * 40 > DEADLINE;
        let value = read().await;
        assert!(value == expected || !late, "{what} stayed {value:?}, not {expected:?}");
        value == expected
    })
    .await;
}
