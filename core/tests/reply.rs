//! What the reply reader makes of first tokens, errors, ends and ids. Replies written here are
//! synthetic.

use serde_json::{Value, json};
use warmroute_core::request::{Api, Usage};
use warmroute_core::usage::UsageReader;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

const CHAT: Option<Api> = Some(Api::Chat);
const RESPONSES: Option<Api> = Some(Api::Responses);
const MESSAGES: Option<Api> = Some(Api::Messages);
const TRITON: Option<Api> = Some(Api::Generate);
const DONE: &str = "data: [DONE]\n\n";

#[derive(Debug, PartialEq)]
struct Seen {
    output: bool,
    error: Option<u16>,
    ended: bool,
    tokens: u32,
    id: Option<String>,
    usage: Usage,
}

fn read_chunks<'a>(api: Option<Api>, chunks: impl IntoIterator<Item = &'a [u8]>) -> Seen {
    let mut reader = UsageReader::new(api);
    chunks.into_iter().for_each(|chunk| reader.feed(chunk));
    Seen {
        output: reader.has_output(),
        error: reader.error(),
        ended: reader.has_ended(),
        tokens: reader.estimated_output_tokens(),
        id: reader.reply_id().map(String::from),
        usage: reader.usage(),
    }
}

/// Reads `reply` whole and in chunks of several sizes, which must all agree.
fn read(api: Option<Api>, reply: impl ToString) -> Seen {
    let reply = reply.to_string();
    let whole = read_chunks(api, [reply.as_bytes()]);
    for size in [1, 2, 7, 61, 300] {
        assert_eq!(read_chunks(api, reply.as_bytes().chunks(size)), whole, "{size}: {reply}");
    }
    whole
}

fn data(event: &Value) -> String {
    format!("data: {event}\n\n")
}

fn named(event: &Value) -> String {
    format!("event: {}\n{}", event["type"].as_str().unwrap(), data(event))
}

fn delta(delta: Value) -> Value {
    json!({"id": "chatcmpl-1", "choices": [{"delta": delta, "finish_reason": null}]})
}

fn finish(reason: &str) -> Value {
    json!({"choices": [{"delta": {"content": ""}, "finish_reason": reason}]})
}

/// All that `api` may send before its first token.
fn opening(api: Option<Api>) -> String {
    let progress = json!({"total": 90, "cache": 0, "processed": 32});
    let events = match api {
        RESPONSES => {
            let response = json!({"id": "resp_1", "instructions": "Be brief.", "output": [],
                "status": "in_progress", "error": null, "text": {"format": {"type": "text"}},
                "tools": [{"type": "function", "name": "f"}]});
            [
                json!({"type": "response.created", "response": response}),
                json!({"type": "response.in_progress", "response": response}),
                json!({"type": "response.output_item.added",
                    "item": {"id": "msg_1", "type": "message", "content": []}}),
                json!({"type": "response.content_part.added",
                    "part": {"type": "output_text", "text": ""}}),
                json!({"type": "response.output_text.delta", "delta": ""}),
            ]
            .map(|event| named(&event))
            .concat()
        }
        MESSAGES => [
            json!({"type": "message_start", "message": {"id": "msg_1", "content": [],
                "usage": {"input_tokens": 9, "output_tokens": 0}}}),
            json!({"type": "content_block_start", "content_block": {"type": "text", "text": ""}}),
            json!({"type": "ping"}),
        ]
        .map(|event| named(&event))
        .concat(),
        TRITON => data(&json!({"model_name": "m", "text_output": ""})),
        None => data(&json!({"content": "", "tokens": [0], "prompt_progress": progress})),
        _ => [
            delta(json!({"role": "assistant", "content": "", "reasoning_content": null})),
            delta(json!({"content": null, "tool_calls": [], "function_call": null})),
            json!({"choices": [{"text": "", "token_ids": [], "prompt_token_ids": [1, 2]}],
                "prompt_progress": progress}),
        ]
        .map(|event| data(&event))
        .concat(),
    };
    format!(": ping\n\nretry: 5\nid: 1\n\nevent: ping\ndata: {{}}\n\ndata:\n\n{events}")
}

/// An event of `api` that carries `text`.
fn token(api: Option<Api>, text: &str) -> String {
    match api {
        RESPONSES => named(&json!({"type": "response.output_text.delta", "delta": text})),
        MESSAGES => named(&json!({"type": "content_block_delta", "delta": {"text": text}})),
        TRITON => data(&json!({"text_output": text})),
        None => data(&json!({"content": text})),
        _ => data(&delta(json!({"content": text}))),
    }
}

const APIS: [Option<Api>; 5] = [CHAT, RESPONSES, MESSAGES, TRITON, None];

#[test]
fn nothing_before_the_first_token_is_output() {
    for api in APIS {
        for ending in ["\n", "\r\n", "\r"] {
            let before = read(api, opening(api).replace('\n', ending));
            assert_eq!((before.output, before.error, before.tokens), (false, None, 0), "{api:?}");
            let after = read(api, (opening(api) + &token(api, "\n")).replace('\n', ending));
            assert_eq!((after.output, after.ended, after.tokens), (true, false, 1), "{api:?}");
        }
    }
}

#[test]
fn every_kind_of_output_is_a_first_token() {
    let block = |delta| json!({"type": "content_block_delta", "delta": delta});
    for (api, event) in [
        (CHAT, delta(json!({"reasoning": "a"}))),
        (CHAT, delta(json!({"reasoning_content": "a"}))),
        (CHAT, delta(json!({"refusal": "a"}))),
        (CHAT, delta(json!({"content": [{"type": "text", "text": "a"}]}))),
        (CHAT, delta(json!({"tool_calls": [{"function": {"name": "f"}}]}))),
        (CHAT, delta(json!({"function_call": {"name": "f"}}))),
        (CHAT, delta(json!({"audio": {"data": "AAAA"}}))),
        (CHAT, json!({"choices": [{"delta": {}}, {"delta": {"content": "a"}}]})),
        (Some(Api::Completions), json!({"choices": [{"text": "a"}]})),
        (Some(Api::Completions), json!({"choices": [{"text": "", "token_ids": [7]}]})),
        (RESPONSES, json!({"type": "response.reasoning_text.delta", "delta": "a"})),
        (RESPONSES, json!({"type": "response.output_text.done", "text": "a"})),
        (RESPONSES, json!({"item": {"type": "function_call", "arguments": ""}})),
        (MESSAGES, block(json!({"thinking": "a"}))),
        (MESSAGES, block(json!({"partial_json": "{"}))),
        (MESSAGES, json!({"content_block": {"type": "tool_use", "input": {}}})),
        (MESSAGES, json!({"content_block": {"type": "text", "text": "a"}})),
        (TRITON, json!({"OUTPUT0": [1]})),
        (None, json!({"anything": 1})),
    ] {
        assert!(read(api, opening(api) + &data(&event)).output, "{event}");
    }
}

#[test]
fn a_normal_end_counts_as_output() {
    for (api, end, ended) in [
        (CHAT, data(&finish("length")), false),
        (CHAT, DONE.into(), true),
        (RESPONSES, named(&json!({"type": "response.completed"})), true),
        (RESPONSES, data(&json!({"type": "response.incomplete"})), true),
        (MESSAGES, named(&json!({"type": "message_stop"})), true),
    ] {
        for tokens in [String::new(), token(api, "a")] {
            let seen = read(api, opening(api) + &tokens + &end);
            assert_eq!((seen.output, seen.error, seen.ended), (true, None, ended), "{end}");
        }
    }
}

#[test]
fn an_error_gives_its_status_before_or_after_output() {
    let typed = |name: &str| data(&json!({"type": "error", "error": {"type": name}}));
    for (error, status) in [
        (data(&json!({"error": {"message": "full", "type": "BadRequest", "code": 503}})), 503),
        (data(&json!({"error": {"code": "429"}})), 429),
        (data(&json!({"error": {"code": 200, "type": "NotFoundError"}})), 404),
        (data(&json!({"error": {"code": "rate_limit_exceeded"}})), 429),
        (data(&json!({"error": "not found"})), 500),
        (data(&json!({"object": "error", "type": "BadRequestError", "code": null})), 400),
        (data(&json!({"type": "error", "code": "server_error"})), 500),
        (typed("invalid_request_error"), 400),
        (typed("authentication_error"), 401),
        (typed("overloaded_error"), 503),
        (typed("SERVICE_UNAVAILABLE"), 503),
        (typed("api_error"), 500),
        ("event: error\r\ndata: {\"code\": 429}\r\n\r\n".into(), 429),
        ("event:error\ndata: it broke\n".into(), 500),
        ("event: error\n\n".into(), 500),
        (data(&finish("error")), 500),
    ] {
        for api in APIS {
            let first = read(api, opening(api) + &error + "\n" + &token(api, "a") + DONE);
            assert_eq!((first.output, first.error), (false, Some(status)), "{api:?} {error}");
            let later = read(api, opening(api) + &token(api, "a") + &error);
            assert_eq!((later.output, later.error), (true, Some(status)), "{api:?} {error}");
            assert_eq!((first.tokens, later.tokens), (0, 1), "{api:?} {error}");
        }
    }
}

#[test]
fn an_abort_is_a_refusal_only_before_output() {
    let native = |reason| data(&json!({"text": "", "meta_info": {"finish_reason": reason}}));
    let response = |kind: &str, response| named(&json!({"type": kind, "response": response}));
    for (api, end, before, after) in [
        (CHAT, data(&finish("abort")), 503, 500),
        (None, native(json!({"type": "abort", "status_code": null})), 503, 500),
        (None, native(json!({"type": "abort", "status_code": 400})), 400, 400),
        (RESPONSES, response("response.completed", json!({"status": "cancelled"})), 503, 500),
        (RESPONSES, response("response.failed", json!({})), 500, 500),
        (RESPONSES, response("response.failed", json!({"error": {"code": 429}})), 429, 429),
    ] {
        let first = read(api, opening(api) + &end + DONE);
        assert_eq!((first.output, first.error), (false, Some(before)), "{end}");
        let later = read(api, opening(api) + &token(api, "a") + &end);
        assert_eq!((later.output, later.error), (true, Some(after)), "{end}");
    }
    let both = read(CHAT, data(&json!({"choices": [{"finish_reason": "abort", "text": "a"}]})));
    assert_eq!((both.output, both.error), (true, Some(500)));
}

#[test]
fn generated_text_and_tool_input_cannot_pass_for_an_error_or_an_end() {
    let fake = json!({"type": "error", "object": "error", "error": {"code": 503},
        "choices": [{"finish_reason": "abort"}], "finish_reason": "abort", "status": "failed"});
    let tool = json!({"error": null, "metadata": fake, "content": [{"input": fake}],
        "item": {"type": "mcp_call", "error": "no such tool", "status": "failed"},
        "choices": [{"delta": {"tool_calls": [fake]}}]});
    for api in APIS {
        for text in ["error", "abort", "[DONE]", &format!("\"}}\n\nevent: error\n{}", data(&fake))]
        {
            let seen = read(api, token(api, text).repeat(2) + &data(&tool));
            assert_eq!((seen.output, seen.error, seen.ended), (true, None, false), "{api:?}");
        }
        assert_eq!(read(api, &tool).error, None);
    }
    assert_eq!(read(None, format!("A transcript.\n\nevent: error\n{}", data(&fake))).error, None);
}

#[test]
fn json_has_output_at_its_first_byte_and_ends_at_its_last() {
    for (api, reply) in [
        (CHAT, json!({"choices": [{"message": {"content": "}"}}]})),
        (Some(Api::Embeddings), json!({"data": [{"embedding": [1, 2]}]})),
        (None, json!([{"score": [1]}, [2], {"score": "]"}])),
    ] {
        let reply = reply.to_string();
        assert!(!read(api, " \n").output);
        for cut in 1..=reply.len() {
            let seen = read(api, &reply[..cut]);
            assert_eq!((seen.output, seen.ended), (true, cut == reply.len()), "{}", &reply[..cut]);
        }
    }
}

#[test]
fn json_that_is_an_error_has_no_output() {
    let aborted = json!({"choices": [{"message": {"content": ""}, "finish_reason": "abort"}]});
    let failed = json!({"object": "response", "status": "failed", "error": {"code": "x"}});
    for (api, reply, status) in
        [(CHAT, &aborted, 503), (TRITON, &json!({"error": "no"}), 500), (RESPONSES, &failed, 500)]
    {
        let seen = read(api, reply);
        assert_eq!((seen.output, seen.error), (false, Some(status)), "{reply}");
    }
    assert_eq!(read(None, failed).error, None, "it was only fetched");
}

#[test]
fn a_stream_of_json_lines_ends_when_it_says_so() {
    let line = |text, done| format!("{}\n", json!({"message": {"content": text}, "done": done}));
    let lines = line("ab", false).repeat(3);
    let seen = read(None, &lines);
    assert_eq!((seen.output, seen.ended, seen.tokens), (true, false, 3));
    assert!(read(None, lines + &line("", true)).ended);
}

#[test]
fn any_data_is_output_when_the_api_is_unknown() {
    for reply in ["RIFF\0\0", "dated text", "i\n", "data: some text\n", "1\n00:00:00,000"] {
        assert!(read(None, reply).output, "{reply}");
        assert!(!read(CHAT, reply).output, "{reply}");
    }
}

#[test]
fn output_is_estimated_where_it_is_not_reported() {
    for api in APIS {
        assert_eq!(read(api, opening(api) + &token(api, "word").repeat(30) + DONE).tokens, 30);
    }
    let usage = data(&json!({"usage": {"prompt_tokens": 5, "completion_tokens": 70}}));
    assert_eq!(read(CHAT, token(CHAT, "word").repeat(30) + &usage + DONE).tokens, 70);

    let text = "word".repeat(100);
    for (api, reply, tokens) in [
        (CHAT, json!({"choices": [{"message": {"content": text}}]}), 100),
        (MESSAGES, json!({"content": [{"text": text}]}), 100),
        (RESPONSES, json!({"instructions": text, "output": [{"content": [{"text": text}]}]}), 100),
        (TRITON, json!({"text_output": text}), 100),
        (Some(Api::Embeddings), json!({"data": [{"embedding": text}]}), 0),
        (None, json!({"results": [{"document": {"text": text}}]}), 0),
    ] {
        assert_eq!(read(api, reply).tokens, tokens, "{api:?}");
    }
}

#[test]
fn every_api_gives_the_id_of_its_reply() {
    for (api, id) in [(CHAT, "chatcmpl-1"), (RESPONSES, "resp_1"), (MESSAGES, "msg_1")] {
        assert_eq!(read(api, opening(api)).id.as_deref(), Some(id));
        assert_eq!(read(api, json!({"content": [{"id": "x"}], "id": id})).id.as_deref(), Some(id));
    }
    let long = read(CHAT, json!({"id": format!("a{}", "é".repeat(200))}));
    assert_eq!(long.id, Some(format!("a{}", "é".repeat(127))));
}

#[test]
fn native_generate_routes_give_their_usage() {
    let expected = Usage {
        prompt_tokens: Some(72),
        cached_tokens: Some(63),
        output_tokens: Some(3),
        cached_blocks: None,
    };
    let sglang = json!({"text": "abc", "output_ids": [1, 2, 3], "meta_info": {"id": "9f",
        "finish_reason": {"type": "length", "length": 3}, "prompt_tokens": 72,
        "completion_tokens": 3, "cached_tokens": 63}});
    let llama = json!({"content": "", "stop": true, "tokens_predicted": 3, "tokens_evaluated": 72,
        "tokens_cached": 74, "timings": {"cache_n": 63, "prompt_n": 9, "predicted_n": 3}});
    for last in [&sglang, &llama] {
        assert_eq!(read(None, last).usage, expected);
        assert_eq!(read(None, token(None, "a") + &data(last)).usage, expected);
    }
    assert_eq!(read(None, data(&sglang)).id.as_deref(), Some("9f"));
    // One prompt's counts must not pass for those of the whole batch.
    assert_eq!(read(None, json!([sglang, sglang])).usage, Usage::default());
}

#[cfg(not(target_arch = "wasm32"))]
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

#[cfg(not(target_arch = "wasm32"))]
mod properties {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;

    const WORDS: &[&str] = &[
        "",
        "error",
        "abort",
        "stop",
        "type",
        "object",
        "choices",
        "delta",
        "content",
        "text",
        "finish_reason",
        "usage",
        "prompt_tokens",
        "completion_tokens",
        "id",
        "response",
        "message",
        "meta_info",
        "code",
        "message_stop",
        "response.failed",
        "tokens_evaluated",
        "\"error\"",
        "[DONE]",
    ];
    const SCRAPS: &[&str] = &[
        "data: ",
        "data:",
        "event: ",
        "error",
        "ping",
        "a.delta",
        "content_block_delta",
        "\n",
        "\r",
        "\n\n",
        "[DONE]",
        "{",
        "}",
        "[",
        "]",
        "\"",
        "\\",
        ":",
        ",",
        "\"error\":",
        "\"abort\"",
    ];

    fn value() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            1 => Just(Value::Null),
            1 => (0..600).prop_map(Value::from),
            3 => select(WORDS).prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 24, 4, |inner| {
            prop_oneof![
                1 => prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                3 => prop::collection::vec((select(WORDS), inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    /// A chat event whose every place holds anything at all.
    fn chat_event() -> impl Strategy<Value = Value> {
        let rarely = || prop_oneof![5 => Just(Value::Null), 1 => value()];
        let content = prop_oneof![Just(""), select(WORDS)];
        let reason = prop_oneof![3 => Just(None), 1 => select(&WORDS[..4]).prop_map(Some)];
        (content, reason, rarely(), value()).prop_map(|(content, reason, error, noise)| {
            let error = if error.is_object() { json!({"message": error}) } else { error };
            json!({"error": error, "metadata": noise, "choices": [{"logprobs": noise,
                "delta": {"content": content}, "finish_reason": reason}]})
        })
    }

    /// Whether output came, and the first error, as a reader of whole trees sees them.
    fn oracle(events: &[Value]) -> (bool, Option<u16>) {
        let is_text = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
        let mut output = false;
        for event in events {
            let reason = &event["choices"][0]["finish_reason"];
            output |= is_text(&event["choices"][0]["delta"]["content"]);
            if reason == "abort" && !output {
                return (false, Some(503));
            }
            let error = &event["error"];
            if error.is_object() || is_text(error) || reason == "error" || reason == "abort" {
                return (output, Some(500));
            }
            output |= is_text(reason);
        }
        (output, None)
    }

    fn cut<'a>(bytes: &'a [u8], cuts: &[Index]) -> Vec<&'a [u8]> {
        let mut at: Vec<_> = cuts.iter().map(|cut| cut.index(bytes.len() + 1)).collect();
        at.extend([0, bytes.len()]);
        at.sort_unstable();
        at.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect()
    }

    proptest! {
        #[test]
        fn a_stream_is_read_as_serde_json_reads_it(
            events in prop::collection::vec(chat_event(), 0..6),
            cuts in any::<[Index; 3]>(),
        ) {
            let reply: String = events.iter().map(data).collect();
            let seen = read_chunks(CHAT, cut(reply.as_bytes(), &cuts));
            prop_assert_eq!((seen.output, seen.error), oracle(&events));
        }

        #[test]
        fn chunking_changes_nothing_even_in_a_broken_stream(
            pieces in prop::collection::vec(prop_oneof![
                2 => select(SCRAPS).prop_map(String::from),
                1 => value().prop_map(|event| data(&event)),
                1 => chat_event().prop_map(|event| data(&event)),
            ], 0..12),
            started in any::<bool>(),
            cuts in any::<[Index; 3]>(),
        ) {
            for api in APIS {
                let reply = token(api, "a").repeat(started.into()) + &pieces.concat();
                let bytes = reply.as_bytes();
                let whole = read_chunks(api, [bytes]);
                prop_assert_eq!(&read_chunks(api, bytes.chunks(1)), &whole);
                prop_assert_eq!(&read_chunks(api, cut(bytes, &cuts)), &whole);
            }
        }
    }
}
