//! Compares prompts and token ids with Python's `transformers`. `make test-probe` runs these.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;
use warmroute_tokenize::{Chat, ChatTokenizer, EncodeError, Hub};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn requests() -> Vec<Value> {
    let chats: Value = serde_json::from_str(include_str!("fixtures/chats.json")).unwrap();
    ["plain", "templated"].iter().flat_map(|set| chats[set].as_array().unwrap().clone()).collect()
}

fn ask_transformers(folder: &Path, requests: &[Value]) -> Vec<Value> {
    let python = env::var("PROBE_PYTHON").expect("PROBE_PYTHON is set by `make test-probe`");
    let mut oracle = Command::new(python)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/transformers_oracle.py"))
        .arg(folder)
        .envs([("TZ", "UTC"), ("HF_HUB_OFFLINE", "1"), ("TRANSFORMERS_VERBOSITY", "error")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    oracle.stdin.take().unwrap().write_all(&serde_json::to_vec(requests).unwrap()).unwrap();
    let output = oracle.wait_with_output().unwrap();
    assert!(output.status.success());
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Asserts agreement on every chat, and returns the prompts of those that both accept.
fn agreed_prompts(folder: &Path) -> Vec<String> {
    let tokenizer = ChatTokenizer::from_folder(folder).unwrap();
    let requests = requests();
    let today = || jiff::Timestamp::now().strftime("%F").to_string();
    let (ours, theirs) = loop {
        // Templates print the date, so a run that straddles midnight is repeated.
        let day = today();
        let ours: Vec<_> = requests
            .iter()
            .map(|request| Chat::from_request(request.as_object().unwrap()).unwrap())
            .map(|chat| Ok::<_, EncodeError>((tokenizer.render(&chat)?, tokenizer.encode(&chat)?)))
            .collect();
        let theirs = ask_transformers(folder, &requests);
        if day == today() {
            break (ours, theirs);
        }
    };
    assert_eq!(ours.len(), theirs.len());
    let mut prompts = Vec::new();
    for (ours, theirs) in ours.into_iter().zip(theirs) {
        match ours {
            Ok((text, ids)) => {
                assert_eq!(Some(&*text), theirs["text"].as_str());
                assert_eq!(Value::from(ids), theirs["ids"], "{text}");
                prompts.push(text);
            }
            Err(error) => assert!(theirs.is_null(), "only we refused ({error:?}): {theirs}"),
        }
    }
    prompts
}

async fn agreed_prompts_of(model: &str) -> Vec<String> {
    agreed_prompts(&Hub::from_env().fetch(model).await.unwrap())
}

#[tokio::test]
#[ignore = "needs transformers and a download: make test-probe"]
async fn smollm2_agrees() {
    assert_eq!(agreed_prompts_of(SMOLLM2).await.len(), requests().len());
}

#[tokio::test]
#[ignore = "needs transformers and a download: make test-probe"]
async fn a_template_that_prints_tools_as_python_dicts_agrees() {
    let prompts = agreed_prompts_of("HuggingFaceTB/SmolLM3-3B").await;
    assert!(prompts.iter().any(|prompt| prompt.contains("{'name': 'weather'")));
}

#[tokio::test]
#[ignore = "needs transformers and a download: make test-probe"]
async fn a_template_that_prints_tools_as_indented_json_agrees() {
    let prompts = agreed_prompts_of("ibm-granite/granite-3.3-2b-instruct").await;
    assert!(prompts.iter().any(|prompt| prompt.contains("    \"name\": \"weather\"")));
}

#[tokio::test]
#[ignore = "needs transformers and a download: make test-probe"]
async fn a_template_with_tool_calls_macros_and_an_exception_agrees() {
    let model = Hub::from_env().fetch(SMOLLM2).await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(model.join(file), folder.path().join(file)).unwrap();
    }
    fs::write(folder.path().join("chat_template.jinja"), include_str!("fixtures/tools.jinja"))
        .unwrap();

    let prompts = agreed_prompts(folder.path());
    assert_eq!(prompts.len(), requests().len() - 1, "the late system message is refused");
    assert!(prompts.iter().any(|prompt| prompt.contains("call 2 5678 add({})")));
}
