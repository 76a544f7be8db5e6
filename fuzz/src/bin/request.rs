//! The request scanner: it never panics, ignores chunking, and agrees with `serde_json`.
#![no_main]

use serde::de::IgnoredAny;
use serde_json::Value;
use warmroute_core::request::{Api, RequestFacts};
use warmroute_core::scan::{Scanner, classify};
use warmroute_fuzz::{APIS, chunks};

fn scan<'a>(api: Option<Api>, chunks: impl IntoIterator<Item = &'a [u8]>) -> RequestFacts {
    let mut scanner = Scanner::new(api);
    chunks.into_iter().for_each(|chunk| scanner.feed(chunk));
    scanner.finish()
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    classify(&String::from_utf8_lossy(body));
    let parsed = serde_json::from_slice::<Value>(body).ok();
    // The padding keeps a cut escape from passing for a fault.
    let malformed = [body, &[body, b"0000"].concat()]
        .iter()
        .all(|body| serde_json::from_slice::<IgnoredAny>(body).is_err_and(|error| !error.is_eof()));
    for api in APIS {
        let facts = scan(api, [body]);
        assert_eq!(facts, scan(api, chunks(body)));
        assert!(facts.marks.is_sorted_by(|a, b| a.offset < b.offset));
        assert!(facts.marks.iter().all(|mark| mark.offset <= facts.prompt_bytes));
        if let Some(parsed) = &parsed {
            let model = parsed["model"].as_str().map(|name| &name[..name.floor_char_boundary(256)]);
            assert_eq!(facts.model.as_deref(), model);
            assert_eq!(facts.stream, parsed["stream"] == true);
        }
        if malformed {
            assert_eq!(scan(api, [body, &[b' '; 12]]).marks, []);
        }
    }
});
