//! The bytes in which a host carries a [`RetryPlan`]. Every request makes and reads them, and JSON
//! cost more than its pick did.

use super::RetryPlan;
use crate::outcome::{Attempt, Outcome};
use crate::refusal::ErrorShape;
use crate::request::Api;

/// Raise it when the layout or one of these lists changes. A try that cannot read its plan is not
/// retried.
const VERSION: u8 = 1;
const APIS: [Api; 6] =
    [Api::Chat, Api::Completions, Api::Responses, Api::Messages, Api::Embeddings, Api::Generate];
const SHAPES: [ErrorShape; 3] = [ErrorShape::OpenAi, ErrorShape::Anthropic, ErrorShape::Triton];
const NONE: u8 = u8::MAX;

fn position<T: PartialEq>(all: &[T], one: Option<T>) -> u8 {
    all.iter().position(|it| Some(it) == one.as_ref()).map_or(NONE, |at| at as u8)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

impl RetryPlan {
    /// Its form for the host to carry.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(64);
        let (api, shape) = (position(&APIS, self.api), position(&SHAPES, Some(self.shape)));
        bytes.extend_from_slice(&[VERSION, api, shape, self.retries]);
        let flags = [self.names_model, self.searches, self.may_repeat, self.is_spent];
        bytes.extend_from_slice(&flags.map(u8::from));
        for word in [self.writer, self.id, self.timeout_ms.unwrap_or(u64::MAX)] {
            bytes.extend_from_slice(&word.to_le_bytes());
        }
        for Attempt { endpoint, outcome, status } in &self.failures {
            bytes.push(position(Outcome::ALL, Some(*outcome)));
            bytes.extend_from_slice(&status.unwrap_or(0).to_le_bytes());
            bytes.extend_from_slice(&(endpoint.len() as u32).to_le_bytes());
            bytes.extend_from_slice(endpoint.as_bytes());
        }
        bytes
    }

    /// Reads that form.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let [VERSION, api, shape, retries] = take(&mut bytes)? else { return None };
        let [names_model, searches, may_repeat, is_spent] = take(&mut bytes)?.map(|it| it != 0);
        let mut word = || take(&mut bytes).map(u64::from_le_bytes);
        let (writer, id, timeout_ms) = (word()?, word()?, word()?);
        let mut failures = Vec::new();
        while let Some([outcome]) = take(&mut bytes) {
            let status = u16::from_le_bytes(take(&mut bytes)?);
            let length = u32::from_le_bytes(take(&mut bytes)?);
            let endpoint = str::from_utf8(bytes.split_off(..length as usize)?).ok()?;
            let outcome = *Outcome::ALL.get(usize::from(outcome))?;
            failures.push(Attempt::new(endpoint, outcome, (status != 0).then_some(status)));
        }
        Some(Self {
            writer,
            id,
            api: APIS.get(usize::from(api)).copied(),
            shape: *SHAPES.get(usize::from(shape))?,
            names_model,
            searches,
            retries,
            may_repeat,
            timeout_ms: (timeout_ms != u64::MAX).then_some(timeout_ms),
            is_spent,
            failures,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_comes_back_whole_and_a_part_of_one_is_refused() {
        let plan = RetryPlan {
            writer: u64::MAX,
            id: 7,
            api: Some(Api::Messages),
            shape: ErrorShape::Anthropic,
            names_model: true,
            searches: false,
            retries: 2,
            may_repeat: false,
            timeout_ms: Some(1_500),
            is_spent: true,
            failures: vec![
                Attempt::new("127.0.0.1:8000", Outcome::Busy, Some(429)),
                Attempt::new("[::1]:8001", Outcome::Stalled, None),
            ],
        };
        for plan in [plan, RetryPlan::default()] {
            let bytes = plan.encode();
            assert_eq!(RetryPlan::decode(bytes.split_last().unwrap_or((&0, &[])).1), None);
            assert_eq!(RetryPlan::decode(&bytes), Some(plan));
        }
    }
}
