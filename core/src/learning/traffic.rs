//! What one pool's requests are like.

use crate::decision::DecisionRecord;
use crate::estimates::PoolEstimate;
use crate::outcome::Outcome;
use crate::state::residents::SOON_MS;

/// Below this, the chat template's own tokens swamp the ratio of tokens to bytes.
const LEAST_BYTES: u32 = 512;

#[derive(Debug)]
pub(super) struct Traffic {
    bytes: f64,
    tokens: f64,
    return_share: f64,
    mean_gap_ms: Option<f64>,
}

impl Default for Traffic {
    /// Four bytes a token, with the weight of one long prompt.
    fn default() -> Self {
        Self { bytes: 8_192.0, tokens: 2_048.0, return_share: 0.0, mean_gap_ms: None }
    }
}

impl Traffic {
    pub(super) fn learn(&mut self, record: &DecisionRecord) {
        if let Some((bytes @ LEAST_BYTES.., tokens)) =
            record.evidence.text_bytes.zip(record.usage.prompt_tokens)
        {
            let bytes = f64::from(bytes);
            self.bytes = self.bytes * 0.95 + bytes;
            self.tokens = self.tokens * 0.95 + f64::from(tokens).clamp(bytes / 12.0, bytes);
        }
        if record.outcome != Some(Outcome::Served) {
            return;
        }
        let gap_ms = record.evidence.returned_after_ms.map(|gap| gap.min(SOON_MS) as f64);
        let returned = if gap_ms.is_some() { 1.0 } else { 0.0 };
        self.return_share += (returned - self.return_share) / 64.0;
        if let Some(gap_ms) = gap_ms {
            let mean = self.mean_gap_ms.get_or_insert(gap_ms);
            *mean += (gap_ms - *mean) / 32.0;
        }
    }

    pub(super) fn estimate(&self, pool: u64) -> PoolEstimate {
        let return_ms = self.mean_gap_ms.map_or(0, |mean| (2.0 * mean) as u64 + 250);
        PoolEstimate {
            pool,
            tokens_per_byte: self.tokens / self.bytes,
            return_share: self.return_share,
            return_ms: return_ms.min(SOON_MS),
        }
    }
}
