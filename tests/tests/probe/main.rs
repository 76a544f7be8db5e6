//! The advisory probe, beside real Envoy.

mod example;
mod llama_cpp;
mod refusals;
mod replies;
mod reuse;

use std::fmt::Display;

use serde_json::{Value, json};
use warmroute_tests::harness::*;

const PATH: &str = "/v1/routing/probe";
/// The time limit is long because the machine may be busy.
const FLAGS: [&str; 2] = ["--probe=127.0.0.1:0", "--probe-timeout=50s"];

async fn up(config: impl Display) -> (Gateway, Prober) {
    let gateway = Gateway::up_with(config, &FLAGS).await;
    gateway.until_fresh().await;
    let prober = Prober::of(&gateway.process);
    (gateway, prober)
}

struct Prober {
    url: String,
    client: reqwest::Client,
}

impl Prober {
    fn of(process: &Process) -> Self {
        Self { url: process.url("probe").unwrap(), client: http_client().build().unwrap() }
    }

    async fn send(&self, request: &Request) -> Reply {
        let mut request = request.clone();
        request.path = PATH.to_owned();
        request.open(&self.client, &self.url).await.unwrap().finish().await
    }

    /// A reply that passes the checks of Switchyard's client, which drops any other.
    async fn ask(&self, request: &Request) -> Value {
        let reply = self.send(request).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        let (asked, reply) =
            (serde_json::from_slice::<Value>(&request.body()).unwrap(), reply.json());
        let candidate = &reply["candidate"];
        let prompt_tokens = count(&reply["prompt_tokens"]);
        assert_eq!(reply["model"], asked["model"]);
        assert!(
            prompt_tokens > 0 && count(&candidate["cache"]["gpu_prefix_tokens"]) <= prompt_tokens
        );
        assert!(candidate["worker_id"].is_string(), "{reply}");
        assert!(candidate["cache"]["effective_prefill_tokens"].is_u64(), "{reply}");
        assert!(candidate["load"]["active_prefill_tokens"].is_u64(), "{reply}");
        reply
    }

    /// The status, and the error's code if there is one.
    async fn outcome(&self, request: &Request) -> (u16, String) {
        let reply = self.send(request).await;
        let code = reply.json()["error"]["code"].as_str().unwrap_or_default().to_owned();
        if reply.status != 200 {
            assert_eq!(reply.json(), json!({"error": {"code": code}}));
            assert!(!reply.header("x-warmroute-detail").is_empty());
        }
        (reply.status, code)
    }

    async fn until_outcome(&self, request: &Request, status: u16, code: &str) {
        until_eq("the probe's outcome", (status, code.to_owned()), async || {
            self.outcome(request).await
        })
        .await;
    }

    /// Waits for the field at a JSON pointer to have a value, and gives that reply.
    async fn until_field(
        &self,
        request: &Request,
        pointer: &str,
        value: impl Into<Value>,
    ) -> Value {
        let mut reply = Value::Null;
        until_eq(pointer, Some(value.into()), async || {
            reply = self.ask(request).await;
            reply.pointer(pointer).cloned()
        })
        .await;
        reply
    }
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

/// The tokens that a reply expects to come from any tier of the cache.
fn predicted(reply: &Value) -> u64 {
    count(&reply["prompt_tokens"]) - count(&reply["candidate"]["cache"]["effective_prefill_tokens"])
}

fn conversation(turns: &[(&str, &str)]) -> Request {
    Request::chat(turns.iter().map(|(role, text)| json!({"role": role, "content": text})).collect())
}

/// A Hugging Face folder with the simulated replicas' template, and as much of their vocabulary as
/// `requests` use: they make a token of every 4 bytes.
fn simulated_tokenizer(requests: &[&Request]) -> Folder {
    let ids = requests.iter().flat_map(|request| {
        warmroute_sim::replica::tokenize(&serde_json::from_slice(&request.body()).unwrap())
    });
    let word = |id: u32| String::from_utf8_lossy(&id.to_le_bytes()).replace('\0', "");
    let mut vocabulary: Value = ids.map(|id| (word(id), id)).collect();
    vocabulary["unknown"] = 0.into();
    let tokenizer = json!({
        "version": "1.0",
        "pre_tokenizer": {
            "type": "Split", "pattern": {"Regex": r"[\s\S]{1,4}"}, "behavior": "Isolated", "invert": false,
        },
        "model": {"type": "WordLevel", "unk_token": "unknown", "vocab": vocabulary},
    });
    let folder = Folder::default();
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.write(
        "chat_template.jinja",
        "{% for m in messages %}\
         {{ raise_exception('no such role') if m.role == 'narrator' }}<|{{ m.role }}|>{{ m.content }}\n\
         {% endfor %}<|assistant|>",
    );
    folder
}
