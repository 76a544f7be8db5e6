//! Folders, requests and templates, with a synthetic tokenizer.

mod common;

use std::fs;

use common::{chat, hi, tokenizer_json};
use serde_json::{Value, json};
use warmroute_tokenize::{ChatError, ChatTokenizer, EncodeError, LoadError};

fn load(files: &[(&str, &str)]) -> Result<ChatTokenizer, LoadError> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer_json()).unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    ChatTokenizer::from_folder(folder.path())
}

fn with_template(template: &str) -> ChatTokenizer {
    load(&[("chat_template.jinja", template)]).unwrap()
}

fn user_says(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

#[test]
fn a_prompt_is_not_truncated_and_gets_one_start_token() {
    let config = json!({
        "bos_token": {"content": "<s>"},
        "chat_template": "{{ bos_token }} {{ messages[0].role }} {{ messages[0].content }} else",
    });
    let tokenizer = load(&[("tokenizer_config.json", &config.to_string())]).unwrap();
    assert_eq!(tokenizer.encode(&hi()).unwrap(), [1, 2, 3, 0]);
}

#[test]
fn the_template_file_outranks_the_config() {
    let files =
        [("tokenizer_config.json", r#"{"chat_template": "old"}"#), ("chat_template.jinja", "new")];
    assert_eq!(load(&files).unwrap().render(&hi()).unwrap(), "new");
}

#[test]
fn a_named_tool_template_serves_only_requests_with_tools() {
    let config = json!({"chat_template": [
        {"name": "tool_use", "template": "{{ tools | tojson }}"},
        {"name": "default", "template": "plain"},
    ]});
    let tokenizer = load(&[("tokenizer_config.json", &config.to_string())]).unwrap();
    let mut request = user_says("hi".into());
    request["tools"] = json!([]);
    assert_eq!(tokenizer.render(&chat(request.clone()).unwrap()).unwrap(), "plain");
    request["tools"] = json!([{"z": "<é>", "a": [1e-7, null]}]);
    let prompt = tokenizer.render(&chat(request).unwrap()).unwrap();
    assert_eq!(prompt, r#"[{"z": "<é>", "a": [1e-07, null]}]"#);
}

#[test]
fn text_parts_are_joined_unless_the_template_reads_parts() {
    let parts = chat(user_says(json!([{"type": "text", "text": "a"}, "b"]))).unwrap();
    for template in ["{{ messages[0].content }}", "{{ '' + messages[0].content }}"] {
        assert_eq!(with_template(template).render(&parts).unwrap(), "a\nb");
    }
    let reads_parts = "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}";
    assert_eq!(with_template(reads_parts).render(&parts).unwrap(), "[a][b]");
}

#[test]
fn an_exception_fails_the_render_without_quoting_the_prompt() {
    let error = with_template("{{ raise_exception('no ' + messages[0].content) }}")
        .encode(&chat(user_says("private words".into())).unwrap())
        .unwrap_err();
    assert!(matches!(error, EncodeError::Template(_)));
    assert!(!error.to_string().contains("private"), "{error}");
}

#[test]
fn runaway_templates_are_stopped() {
    let spins = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    let recurses = "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}";
    for template in [spins, recurses, "{{ 'x' * 999999999999 }}"] {
        let result = with_template(template).render(&hi());
        assert!(matches!(result, Err(EncodeError::Template(_))), "{template}");
    }
    let result = with_template("{{ 'x' * 5000000 }}").render(&hi());
    assert!(matches!(result, Err(EncodeError::TooLong)));
}

#[test]
fn the_largest_request_fits_the_budget() {
    let message = json!({"role": "user", "content": "word ".repeat(200)});
    let request = chat(json!({"messages": vec![message; 2_000]})).unwrap();
    let prompt = with_template(include_str!("fixtures/tools.jinja")).render(&request).unwrap();
    assert_eq!(prompt.matches("word").count(), 400_000);
}

#[test]
fn a_bad_folder_is_explained() {
    let message = |files| load(files).err().unwrap().to_string();
    assert!(message(&[]).contains("has no chat template"));
    assert!(message(&[("chat_template.jinja", "{% if %}")]).contains("does not compile"));
    assert!(message(&[("tokenizer_config.json", "{")]).contains("tokenizer_config.json"));
    assert!(message(&[("tokenizer.json", "[]")]).contains("tokenizer.json"));
}

#[test]
fn malformed_requests_are_told_from_ones_that_cannot_be_judged() {
    let with = |key: &str, value: Value| {
        let mut request = user_says("hi".into());
        request[key] = value;
        request
    };
    for request in [
        json!({}),
        json!({"messages": []}),
        json!({"messages": ["hi"]}),
        user_says(7.into()),
        user_says(json!([{"type": "text"}])),
        with("tools", "all".into()),
        with("chat_template_kwargs", json!([])),
    ] {
        assert!(matches!(chat(request.clone()), Err(ChatError::Invalid(_))), "{request}");
    }
    for request in [
        user_says(json!([{"type": "image_url", "image_url": {"url": "data:,"}}])),
        user_says(json!([{"image_url": "data:,"}])),
        with("chat_template", "{{ 1 }}".into()),
        with("continue_final_message", true.into()),
    ] {
        assert!(matches!(chat(request.clone()), Err(ChatError::Unsupported(_))), "{request}");
    }
}
