//! Finds records by the words that the page and `explain` show for them.

use super::Entry;
use super::entry::names;
use super::result::outcome;

/// Words, all of which a record must have. Letter case does not matter.
pub(crate) struct Search {
    text: String,
}

impl Search {
    pub(crate) fn new(text: &str) -> Self {
        Self { text: text.trim().to_lowercase() }
    }

    pub(crate) fn matches(&self, entry: &Entry) -> bool {
        if self.text.is_empty() {
            return true;
        }
        let fields = Vec::from_iter(fields(entry).map(|field| field.to_lowercase()));
        fields.iter().any(|field| names(field, &self.text))
            || (self.text.split_whitespace()).all(|word| fields.iter().any(|f| has_word(f, word)))
    }
}

/// Three digits are most likely a status, and would be part of too many ids and ports.
fn has_word(field: &str, word: &str) -> bool {
    if word.len() == 3 && word.bytes().all(|byte| byte.is_ascii_digit()) {
        field.split(|c: char| !c.is_alphanumeric()).any(|part| part == word)
    } else {
        field.contains(word)
    }
}

fn fields(entry: &Entry) -> impl Iterator<Item = String> {
    let record = &entry.record;
    let served = record.served.as_ref();
    let words = [
        Some(record.request_id.as_str()),
        record.reply_id.as_deref(),
        record.session_id.as_deref(),
        Some(&record.decision.model),
        record.unknown_model.as_deref(),
        served.map(|served| served.endpoint.as_str()),
        served.map(|served| served.backend_ref.as_str()),
        served.map(|served| served.engine.as_str()),
        Some(record.decision.reason.as_str()),
        Some(outcome(record).as_str()),
        record.refusal.as_deref(),
        record.wait_reason.map(|reason| reason.as_str()),
        record.tenant.as_deref(),
        record.class.as_deref(),
        Some(&entry.gateway),
        (record.attempts.len() > 1).then_some("retried"),
    ];
    let attempts = record.attempts.iter();
    let tried = attempts.clone().flat_map(|tried| [&tried.endpoint, tried.outcome.as_str()]);
    let statuses = attempts.map(|tried| tried.status).chain([record.status]).flatten();
    (words.into_iter().flatten().chain(tried).map(str::to_owned))
        .chain(statuses.map(|status| status.to_string()))
}
