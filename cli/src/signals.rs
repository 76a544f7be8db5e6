//! The signals that stop a command.

use tokio::signal::unix::{SignalKind, signal};

/// Ends on SIGINT or SIGTERM. The signals are caught from the call, not from the first poll.
pub(crate) fn terminated() -> impl Future<Output = ()> {
    // A signal that cannot be caught keeps its default, which also ends the process.
    let caught = |kind| {
        let signal = signal(kind);
        async move {
            match signal {
                Ok(mut signal) => signal.recv().await,
                Err(_) => std::future::pending().await,
            }
        }
    };
    let (interrupt, terminate) = (caught(SignalKind::interrupt()), caught(SignalKind::terminate()));
    async move {
        tokio::select! {
            _ = interrupt => {}
            _ = terminate => {}
        }
    }
}
