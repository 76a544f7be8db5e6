//! Replies of real engines.

use super::*;

#[test]
fn recorded_replies_give_their_true_values() {
    let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/samples");
    if !std::path::Path::new(samples).is_dir() {
        use std::io::Write;
        // The test runner hides what `eprintln!` writes.
        let _ = writeln!(std::io::stderr(), "skipped: there are no samples at {samples}");
        return;
    }
    let load = |file| std::fs::read_to_string(format!("{samples}/cpu-runs/{file}")).unwrap();
    for (file, api, events_before_token, error, tokens, id) in [
        ("vllm-0.32.0-chat-stream.sse", CHAT, 1, None, 8, "chatcmpl-99d574b449dad0cc"),
        ("vllm-0.32.0-chat-stream-nousage.sse", CHAT, 1, None, 8, "chatcmpl-b48e68ff39f3fea4"),
        ("vllm-0.32.0-chat-stream-worker-killed.sse", CHAT, 1, Some(500), 1, "chatcmpl-a79"),
        ("vllm-0.32.0-responses-stream.sse", RESPONSES, 4, None, 8, "resp_b3c5cb63d0f7c52a"),
        ("vllm-0.32.0-responses.json", RESPONSES, 0, None, 8, "resp_9db92d14913302c4"),
        ("vllm-0.32.0-messages.json", MESSAGES, 0, None, 8, "chatcmpl-8edad3c2ac35a53c"),
        ("sglang-0.5.23-chat-stream.sse", CHAT, 1, None, 8, "60b3151c"),
        ("sglang-0.5.23-chat-stream-nousage.sse", CHAT, 1, None, 8, "15767afa"),
        ("sglang-0.5.23-chat-warm.json", CHAT, 0, None, 8, "94bc1e82"),
        ("sglang-0.5.23-responses.json", RESPONSES, 0, None, 8, "resp_79b2"),
        ("sglang-0.5.23-messages.json", MESSAGES, 0, None, 8, "msg_c8da"),
        ("../engines/llamacpp-9222-messages.sse", MESSAGES, 2, None, 3, "chatcmpl-rwh"),
    ] {
        let reply = load(file);
        let seen = read(api, &reply);
        assert_eq!((seen.error, seen.ended, seen.tokens), (error, true, tokens), "{file}");
        assert!(seen.id.unwrap().starts_with(id), "{file}");
        let events = |count| reply.split_inclusive("\n\n").take(count).collect::<String>();
        assert!(!read(api, events(events_before_token)).output, "{file}");
        assert!(read(api, events(events_before_token + 1)).output, "{file}");
    }
    assert_eq!(read(TRITON, load("triton-2.51.0-generate_stream.sse")).tokens, 3);
    assert_eq!(read(Some(Api::Embeddings), load("vllm-0.32.0-embeddings.json")).tokens, 0);
    for (file, api, status) in [
        ("vllm-0.32.0-error-too-long.json", CHAT, 400),
        ("vllm-0.32.0-error-too-long-messages.json", MESSAGES, 400),
        ("vllm-0.32.0-error-unknown-model.json", CHAT, 404),
        ("sglang-0.5.23-error-too-long.json", CHAT, 400),
        ("sglang-0.5.23-error-too-long-messages.json", MESSAGES, 400),
    ] {
        let seen = read(api, load(file));
        assert_eq!((seen.output, seen.error), (false, Some(status)), "{file}");
    }
}
