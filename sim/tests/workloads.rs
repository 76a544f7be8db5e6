//! Generated workloads and trace files. The traces here are synthetic.

use std::io::Write;

use clap::ValueEnum;
use flate2::write::GzEncoder;
use serde_json::Value;
use warmroute_sim::engine::Costs;
use warmroute_sim::workload::{Form, Pattern, TraceError, Workload, read_trace};

const MOONCAKE: &str = r#"{"timestamp": 5000, "input_length": 600, "output_length": 7, "hash_ids": [0, 1]}
{"timestamp": 5000, "input_length": 1100, "output_length": 9, "hash_ids": [0, 2, 3]}

{"timestamp": 8000, "input_length": 20, "output_length": 0, "hash_ids": []}
"#;
const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\r
2023-11-30 23:59:59.5000000,374,44\r
2023-12-01 00:00:01.0000000,374,109\r
";

fn read(content: &[u8], limit: usize) -> Result<Workload, TraceError> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content).unwrap();
    read_trace(file.path(), limit, 2)
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn outline(workload: &Workload) -> Vec<(f64, u32, u32)> {
    workload.requests.iter().map(|r| (r.at, r.prompt_tokens(), r.output_tokens)).collect()
}

fn shared_bytes(workload: &Workload) -> usize {
    let (first, second) = (workload.requests[0].text(), workload.requests[1].text());
    first.iter().zip(second).take_while(|(a, b)| *a == b).count()
}

#[test]
fn mooncake_blocks_become_shared_text_and_tied_times_are_spread() {
    let workload = read(MOONCAKE.as_bytes(), usize::MAX).unwrap();
    assert_eq!(outline(&workload), [(0.0, 600, 7), (1.5, 1100, 9), (3.0, 20, 1)]);
    assert!((2048..2052).contains(&shared_bytes(&workload)));
    assert_eq!(workload.schedule(2.0), [0.0, 0.75, 1.5]);
    assert_eq!(read(&gzip(MOONCAKE), usize::MAX).unwrap(), workload);
    assert_eq!(read(MOONCAKE.as_bytes(), 2).unwrap().requests.len(), 2);
}

#[test]
fn azure_requests_share_nothing_and_may_cross_midnight() {
    let workload = read(AZURE.as_bytes(), usize::MAX).unwrap();
    assert_eq!(outline(&workload), [(0.0, 374, 44), (1.5, 374, 109)]);
    assert!(shared_bytes(&workload) < 4);
}

#[test]
fn a_csv_reads_the_same_however_it_was_saved() {
    let utf16 = format!("\u{feff}{AZURE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved = [
        AZURE.replace(',', ";").replace("374", "374,0"),
        AZURE.replace(',', "\t").to_lowercase(),
        AZURE.replace("374", "374.0").replace("44", "\"44\"").replace(',', " ,"),
        format!("Monday's traffic\n,,\n{AZURE},,\n"),
        "note,Generated Tokens,context_tokens,Timestamp\n\"a,\nb\",44,374,2023-11-30T23:59:59.5Z\n\
         ,109,374,2023-12-01T02:00:01+02:00"
            .to_owned(),
    ];
    for content in saved.map(String::into_bytes).into_iter().chain([utf16]) {
        let workload = read(&content, usize::MAX).unwrap();
        assert_eq!(outline(&workload), [(0.0, 374, 44), (1.5, 374, 109)]);
    }
}

/// A line of a decision log, whose reply has 20 tokens.
fn logged(second: u32, replica: &str, prompt: u32, cached: u32) -> String {
    format!(
        r#"{{"format":1,"at_unix_ms":{},"decision":{{"model":"qwen","prompt_tokens":1}},"served":{{"endpoint":"{replica}"}},"status":200,"usage":{{"prompt_tokens":{prompt},"cached_tokens":{cached},"output_tokens":20}}}}
"#,
        second * 1_000
    )
}

#[test]
fn a_decision_log_gives_arrivals_sizes_and_who_repeats_whom() {
    let log = [
        logged(11, "a", 3_000, 0),
        logged(10, "a", 1_000, 0),
        logged(12, "b", 1_000, 0),
        logged(13, "a", 1_500, 992),
        logged(14, "a", 4_000, 3_016),
        logged(15, "a", 7, 0).replace(":200,", ":400,"),
        logged(16, "a", 7, 0)[..70].to_owned(),
    ];
    let workload = read(log.concat().as_bytes(), usize::MAX).unwrap();
    let sizes = [(0.0, 1_000), (1.0, 3_000), (2.0, 1_000), (3.0, 1_500), (4.0, 4_000)];
    assert_eq!(outline(&workload), sizes.map(|(at, prompt)| (at, prompt, 20)));
    let shared = |a: usize, b: usize| {
        let (a, b) = (workload.requests[a].text(), workload.requests[b].text());
        a.iter().zip(b).take_while(|(a, b)| *a == b).count() / 4
    };
    assert_eq!([shared(3, 0), shared(3, 1), shared(3, 2), shared(4, 1)], [992, 0, 0, 3_000]);
    let replied = workload.requests[4].prompt[1];
    assert_eq!((replied.id, replied.tokens), (workload.requests[1].reply_id, 16));
}

#[test]
fn a_bad_trace_names_the_line_and_the_cause() {
    let cases = [
        ("hello\n".to_owned(), ":1: expected a Mooncake trace"),
        ("\n".to_owned(), "holds no requests"),
        (format!("{MOONCAKE}{{\"timestamp\": 1}}"), ":5: not a Mooncake request: missing field"),
        (MOONCAKE.replace("1100", "4000000000"), ":2: a length of 4000000000 tokens"),
        (AZURE.replace("109", "-1"), ":3: GeneratedTokens is \"-1\""),
        (AZURE.replace("2023-11-30", "today"), ":2: TIMESTAMP is \"today"),
        (AZURE.replace(",44", ""), ":2: expected the 3 fields"),
        (AZURE.replace("109", "1.5"), ":3: GeneratedTokens is 1.5; expected a whole"),
        (AZURE.replace("109", "1.000"), ":3: GeneratedTokens is \"1.000\""),
        (AZURE.replace("109", "99999999999"), ":3: a length of 99999999999 tokens"),
        (AZURE.replace("\r\n", "\n\n").replace("109", "x"), ":5: GeneratedTokens is \"x\""),
        (AZURE.replace("ContextTokens", "Tokens"), ":1: the header has no ContextTokens column"),
        (MOONCAKE.replace("8000", "1e300"), ":4: its time is over a year from line 2's"),
        (AZURE.replace('\n', ""), ":1: lines end in a lone CR"),
        ("x".repeat(2 << 20), ":1: the line is over 1 MiB long"),
        (logged(0, "a", 9, 0).replace(":1,", ":2,"), ":1: it has format 2"),
        (logged(0, "a", 9, 0).replace(r#""output_tokens":20"#, r#""x":0"#), "include_usage"),
        (logged(0, "a", 9, 0) + &logged(1, "a", 9, 0).replace("qwen", "llama"), ":2: it is for"),
    ];
    for (content, expected) in cases {
        let error = read(content.as_bytes(), usize::MAX).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let cut_short = &gzip(MOONCAKE)[..40];
    assert!(matches!(read(cut_short, usize::MAX), Err(TraceError::Io(..))));
}

#[test]
fn a_seed_fixes_a_generated_workload() {
    for pattern in Pattern::value_variants() {
        assert_eq!(pattern.generate(50, 2, 1), pattern.generate(50, 2, 1));
        assert_ne!(pattern.generate(50, 2, 1), pattern.generate(50, 2, 2));
    }
}

#[test]
fn a_chat_turn_repeats_the_last_turn_and_its_reply() {
    let requests = Pattern::Chat.generate(200, 2, 1).requests;
    let pairs: Vec<_> = requests.iter().filter_map(|r| Some((&requests[r.after?], r))).collect();
    assert!(pairs.len() > 100);
    for (before, turn) in pairs {
        assert!(turn.text().starts_with(&before.text()));
        assert_eq!(turn.prompt[before.prompt.len()].tokens, before.output_tokens);
    }
}

#[test]
fn both_forms_of_a_body_hold_the_same_text() {
    for request in Pattern::Agents.generate(10, 1, 1).requests {
        let parse = |form| serde_json::from_slice::<Value>(&request.body(form)).unwrap();
        let (chat, completion) = (parse(Form::Chat), parse(Form::Completion));
        let messages = chat["messages"].as_array().unwrap().iter();
        let text: String = messages.map(|message| message["content"].as_str().unwrap()).collect();
        assert_eq!(completion["prompt"], text);
        assert_eq!(text.len(), request.prompt_tokens() as usize * 4);
        assert_eq!(chat["max_tokens"], request.output_tokens);
    }
}

#[test]
fn capacity_counts_a_shared_passage_once() {
    let costs = Costs { step_seconds: 0.0, live_token_seconds: 0.0, ..Costs::default() };
    let capacity = read(MOONCAKE.as_bytes(), usize::MAX).unwrap().capacity(&costs);
    let computed_tokens = 600.0 + (1100.0 - 512.0) + 20.0;
    assert!((capacity - 2.0 * 3.0 * 12_000.0 / computed_tokens).abs() < 1e-9);
}
