//! How long a request's body is held before its pick, and the budget that held bodies share.

use crate::head::Head;
use crate::refusal::Refusal;
use crate::request::RequestFacts;
use crate::router::Router;
use crate::scan::Scanner;

/// About a million tokens. Once the pool is known, more than this is not worth waiting for.
const ENOUGH_TO_PICK: usize = 4 << 20;
/// The most that one worker or picker holds, over all its requests.
pub(crate) const HELD_BUDGET: usize = 160 << 20;
/// The part of that which bodies beyond [`ENOUGH_TO_PICK`] cannot take from ordinary ones.
const ORDINARY_RESERVE: usize = 32 << 20;
/// A body this small is held even over budget, so that large uploads cannot degrade small ones.
const ALWAYS_HELD: usize = 64 << 10;

/// A body that is arriving. The caller keeps its bytes.
#[derive(Debug)]
pub struct Upload {
    /// `None` for a body that cannot be read. It is held all the same, or an upload that stalls
    /// would count as a running request.
    scanner: Option<Scanner>,
    held: usize,
}

/// What to do with a body that has not ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Go on holding it.
    Wait,
    /// Pick now: the rest cannot change its pool.
    PickEarly,
    /// Pick now, though it has not named its model. If no pool can be told, this says why.
    CutShort(Refusal),
}

impl Upload {
    /// Starts to hold a body, unless it has no pool and could not be read to find one.
    pub fn begin(head: &Head, router: &Router) -> Option<Self> {
        let scanner = match &head.form {
            Some(content_type) => Scanner::for_form(content_type),
            None if head.opaque => None,
            None if head.api.is_some() => Some(Scanner::new(head.api)),
            None => Some(Scanner::for_operation(head.operation)),
        };
        let has_use = scanner.is_some() || router.pools.resolve(head.model.as_deref()).is_some();
        (has_use && !head.upgrades).then_some(Self { scanner, held: 0 })
    }

    pub(crate) fn scanner(&self) -> Option<&Scanner> {
        self.scanner.as_ref()
    }

    /// The bytes that have arrived.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Counts `bytes` more. If the body is being read, `feed` gives them to the scanner and says
    /// whether it could.
    pub fn grow(&mut self, bytes: usize, feed: impl FnOnce(&mut Scanner) -> bool) {
        self.held = self.held.saturating_add(bytes);
        if let Some(scanner) = &mut self.scanner {
            let could_read = feed(scanner);
            if !could_read {
                self.scanner = None;
            }
        }
    }

    pub(crate) fn feed(&mut self, chunk: &[u8]) {
        self.held = self.held.saturating_add(chunk.len());
        if let Some(scanner) = &mut self.scanner {
            scanner.feed(chunk);
        }
    }

    /// Counts bytes that could not be read, after which the rest makes no sense.
    pub(crate) fn skip(&mut self, bytes: usize) {
        self.held = self.held.saturating_add(bytes);
        self.scanner = None;
    }

    /// `all_held` counts every body that the caller holds, this one included. `limit` is the most
    /// that it can hold of one.
    pub fn verdict(&self, head: &Head, router: &Router, all_held: usize, limit: usize) -> Verdict {
        let size = self.held;
        let may_name_model = self.scanner.as_ref().is_some_and(|scanner| scanner.model().is_none());
        let pool_is_settled = head.model.is_some() || !may_name_model || !router.model_matters();
        let budget = HELD_BUDGET - if size > ENOUGH_TO_PICK { ORDINARY_RESERVE } else { 0 };
        let over_budget = all_held > budget && size > ALWAYS_HELD;
        if pool_is_settled && (over_budget || size >= ENOUGH_TO_PICK.min(limit / 2)) {
            Verdict::PickEarly
        } else if size >= limit {
            Verdict::CutShort(Refusal::model_too_late(limit))
        } else if over_budget {
            Verdict::CutShort(Refusal::holding_too_much())
        } else {
            Verdict::Wait
        }
    }

    /// What the body has shown. Its size so far stands in for a length that `head` lacks.
    pub fn finish(self, head: &mut Head) -> RequestFacts {
        head.content_length.get_or_insert(self.held as u32);
        self.scanner.map(Scanner::finish).unwrap_or_default()
    }
}
