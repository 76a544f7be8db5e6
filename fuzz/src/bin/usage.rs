//! The usage reader: it never panics, ignores chunking, and finds nothing in generated text.
#![no_main]

use serde_json::json;
use warmroute_core::request::{Api, Usage};
use warmroute_core::usage::UsageReader;
use warmroute_fuzz::{APIS, chunks};

fn read<'a>(api: Option<Api>, chunks: impl IntoIterator<Item = &'a [u8]>) -> (Usage, Option<u64>) {
    let mut reader = UsageReader::new(api);
    chunks.into_iter().for_each(|chunk| reader.feed(chunk));
    (reader.usage(), reader.response_id())
}

libfuzzer_sys::fuzz_target!(|reply: &[u8]| {
    let quoted = format!("data: {}\n\n", json!({"text": String::from_utf8_lossy(reply)}));
    for api in APIS {
        let (usage, id) = read(api, [reply]);
        assert_eq!((usage, id), read(api, chunks(reply)));
        assert!(usage.cached_tokens <= usage.prompt_tokens);
        assert_eq!(read(api, chunks(quoted.as_bytes())), (Usage::default(), None));
    }
});
