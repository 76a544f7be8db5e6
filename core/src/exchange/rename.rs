//! Gives a request the name that its model's engines know.

use std::ops::Range;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::head::Head;
use crate::router::Router;
use crate::state::pools::Naming;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The one edit that a request may need.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rename {
    /// The bytes of the body to replace; empty if the body stays as it is.
    pub span: Range<usize>,
    /// What replaces them.
    pub bytes: Vec<u8>,
    /// The request headers that change with it.
    pub headers: Vec<(&'static str, String)>,
}

impl Rename {
    /// `in_body` is the body's `model`, and `span` is where it lies.
    pub(super) fn of(
        head: &Head,
        in_body: Option<&str>,
        span: Option<Range<usize>>,
        router: &Router,
    ) -> Option<Self> {
        let (pool, naming) = router.pools.resolve(head.model.as_deref().or(in_body))?;
        let served = pool.served_name.as_deref()?;
        if matches!(naming, Naming::Adapter | Naming::Unknown) {
            return None;
        }
        let mut rename = Self::default();
        if let Some(named) = &head.naming_path {
            let (before, after) =
                (named.path.get(..named.span.start)?, named.path.get(named.span.end..)?);
            let name = utf8_percent_encode(served, ESCAPED);
            rename.headers.push((":path", format!("{before}{name}{after}")));
        }
        if let Some(span) = span {
            let is_form = head.form.is_some();
            rename.bytes = if is_form { served.into() } else { serde_json::to_vec(served).ok()? };
            let length = head.content_length.map(|length| length as usize);
            let length =
                length.map(|length| length.saturating_sub(span.len()) + rename.bytes.len());
            rename.headers.extend(length.map(|length| ("content-length", length.to_string())));
            rename.span = span;
        }
        Some(rename)
    }
}
