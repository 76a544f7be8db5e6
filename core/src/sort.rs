//! One sort for every type. Each use of the standard library's adds up to 10 KiB to the filter.

use std::cmp::Ordering;

/// `items` in order, with equal ones as they came.
pub(crate) fn sorted<T>(
    items: impl Iterator<Item = T>,
    compare: impl Fn(&T, &T) -> Ordering,
) -> Vec<T> {
    let mut items = Vec::from_iter(items.map(Some));
    let order = order(items.len(), &|a, b| match (items.get(a), items.get(b)) {
        (Some(Some(a)), Some(Some(b))) => compare(a, b),
        _ => Ordering::Equal,
    });
    order.into_iter().filter_map(|at| items.get_mut(at)?.take()).collect()
}

#[inline(never)]
fn order(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut order = Vec::from_iter(0..len);
    order.sort_unstable_by(|&a, &b| compare(a, b).then(a.cmp(&b)));
    order
}
