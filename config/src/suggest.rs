//! Telling a user what they probably meant.

/// A name without its case and punctuation, so that `vLLM`, `llama-cpp` and `backendRefs` match.
pub(crate) fn fold(name: &str) -> String {
    // East Asian keyboards type a full-width copy of ASCII.
    let narrow = |c| match c {
        '！'..='～' => char::from((u32::from(c) - 0xfee0) as u8),
        _ => c,
    };
    name.chars().map(narrow).filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The candidate that `written` is most likely a typo of.
pub(crate) fn closest<'a>(
    written: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let written = fold(written);
    let allowed = if written.len() >= 8 { 2 } else { 1 };
    candidates
        .into_iter()
        .map(|candidate| (strsim::osa_distance(&written, &fold(candidate)), candidate))
        .filter(|&(distance, _)| distance <= allowed)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// The end of a message about a name that is not among `accepted`.
pub(crate) fn choices(written: &str, accepted: &[&str]) -> String {
    const SHOWN: usize = 32;
    let folded = fold(written);
    // `ttl_ms` for `ttl`, or `api_keys` for `api_key`.
    let related = |name: &&str| {
        let name = fold(name);
        folded.len() >= 3 && (folded.starts_with(&name) || name.starts_with(&folded))
    };
    let guess = closest(written, accepted.iter().copied())
        .or_else(|| accepted.iter().copied().find(related))
        .map_or(String::new(), |name| format!("did you mean `{name}`? "));
    let more = if accepted.len() > SHOWN { ", ..." } else { "" };
    format!("{guess}accepted: {}{more}", accepted[..accepted.len().min(SHOWN)].join(", "))
}

/// A key, for a message. With a space or colon missing, a key runs on into its value, which may be
/// a credential, so it is cut where a key would end.
pub(crate) fn quote_key(key: &str) -> String {
    match key.split_once([':', '=', ' ']) {
        Some((start, _)) => quote(&format!("{start}...")),
        None => quote(key),
    }
}

/// A user's text, for a message: short, and on one line.
pub(crate) fn quote(text: &str) -> String {
    const SHOWN: usize = 80;
    let start: String = text.chars().take(SHOWN).collect();
    let more = if start.len() < text.len() { "..." } else { "" };
    format!("`{}{more}`", start.escape_debug())
}
