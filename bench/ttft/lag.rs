//! Tells whether the machine kept up, since a starved run times the machine and not the routers.

use std::time::Duration;

use tokio::time::{Instant, sleep};

const PERIOD: Duration = Duration::from_millis(50);

/// Runs `work`, and gives with its result how late a timer fired meanwhile, on average.
pub(crate) async fn during<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let (mut late, mut ticks) = (Duration::ZERO, 0);
    tokio::pin!(work);
    loop {
        let start = Instant::now();
        tokio::select! {
            result = &mut work => return (result, late / ticks.max(1)),
            () = sleep(PERIOD) => {
                late += start.elapsed().saturating_sub(PERIOD);
                ticks += 1;
            }
        }
    }
}
