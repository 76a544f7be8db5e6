//! Spreads independent runs over the cores.

use std::sync::Mutex;
use std::thread;

/// The results are in the order of `inputs`.
pub(crate) fn map<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> O + Sync,
) -> Vec<O> {
    let inputs: Vec<_> = inputs.into_iter().collect();
    let mut outputs: Vec<_> = inputs.iter().map(|_| None).collect();
    let queue = Mutex::new(inputs.into_iter().zip(&mut outputs));
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((input, output)) = next() {
                    *output = Some(work(input));
                }
            });
        }
    });
    drop(queue);
    outputs.into_iter().flatten().collect()
}
