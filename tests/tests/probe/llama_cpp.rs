//! Token ids and predictions against real llama.cpp. `make test-probe` runs these.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use warmroute_sim::replica::Port;
use warmroute_tests::harness::*;
use warmroute_tokenize::{Chat, ChatTokenizer};

use crate::{conversation, count, predicted, up};

const CHATS: &str = include_str!("../../../telemetry-agent/tokenize/tests/fixtures/chats.json");

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is set by `make test-probe`"))
}

struct Server {
    url: String,
    client: reqwest::Client,
    _process: Process,
    _port: Port,
}

impl Server {
    async fn start() -> Self {
        let port = Port::reserve((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let mut process = Process::spawn(
            Command::new(setting("LLAMA_SERVER"))
                .args(["--model", &setting("SMOLLM2_GGUF"), "--alias", MODEL])
                .args(["--host", "127.0.0.1", "--port", &port.addr().port().to_string()])
                .args(["--ctx-size", "2048", "--parallel", "1", "--metrics", "--offline"])
                .args(["--threads", "1", "--threads-batch", "1"])
                .envs([("MKL_NUM_THREADS", "1"), ("OMP_NUM_THREADS", "1")]),
        );
        let url = format!("http://{}", port.addr());
        // It closes an idle connection after 5 s, which tokenizing here can outlast.
        let client = http_client().pool_max_idle_per_host(0).build().unwrap();
        until("llama.cpp has loaded the model", async || {
            process.assert_running();
            client
                .get(format!("{url}/health"))
                .send()
                .await
                .is_ok_and(|reply| reply.status() == 200)
        })
        .await;
        Self { url, client, _process: process, _port: port }
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let reply =
            Request::json(path, body).open(&self.client, &self.url).await.unwrap().finish().await;
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.json()
    }
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model: make test-probe"]
async fn token_ids_equal_llama_cpps() {
    let server = Server::start().await;
    let tokenizer = ChatTokenizer::from_folder(Path::new(&setting("SMOLLM2_DIR"))).unwrap();
    let chats: Value = serde_json::from_str(CHATS).unwrap();
    let mut chats = chats["plain"].as_array().unwrap().clone();
    chats
        .push(json!({"messages": [{"role": "user", "content": include_str!("../../../LICENSE")}]}));
    for chat in chats {
        let ours =
            tokenizer.encode(&Chat::from_request(chat.as_object().unwrap()).unwrap()).unwrap();
        let prompt = server.post("/apply-template", chat).await["prompt"].take();
        let theirs =
            server.post("/tokenize", json!({"content": prompt, "add_special": true})).await;
        assert_eq!(Value::from(ours), theirs["tokens"], "{prompt}");
    }
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model: make test-probe"]
async fn a_warm_prediction_is_within_one_block_of_what_llama_cpp_reuses() {
    let server = Server::start().await;
    let model = json!({"name": MODEL, "backend_refs": [{"endpoint": server.url}]});
    for (source, topic) in [("tokenizer", "Ships"), ("engine", "Trains")] {
        let mut config = json!({"providers": {"models": [model]}, "warmroute": {"ttl": "60s"}});
        if source == "tokenizer" {
            config["providers"]["models"][0]["tokenizer"] = setting("SMOLLM2_DIR").into();
        }
        let (gateway, prober) = up(config).await;

        // Prose takes far fewer tokens a byte than numbers do, so bytes are a poor guide here.
        let system =
            format!("{topic} are the subject. Answer each question in a word. ").repeat(12);
        let numbers = "Add 3141, 5926, 5358, 9793, 2384, 6264, 3383, 2795, 288 and 4197.";
        let opening = [("system", &*system), ("user", "Which is the largest?")];
        let sums = [opening[0], ("user", numbers)];
        let follow_up = [sums[0], sums[1], ("assistant", "Perhaps 43529."), ("user", numbers)];
        prober.until_field(&conversation(&opening), "/prompt_tokens_source", source).await;
        gateway.ok(conversation(&opening)).await;

        for (case, turns) in
            [("repeat", &opening[..]), ("new question", &sums), ("next turn", &follow_up)]
        {
            let request = conversation(turns);
            gateway.sync().await;
            gateway.admin().until_idle().await;
            let reply = prober.ask(&request).await;
            let outcome = gateway.ok(request).await;
            let (expected, actual) = (predicted(&reply), outcome.cached_tokens().unwrap());
            println!(
                "{source}, {case}: predicted {expected}, reused {actual} of {}",
                reply["prompt_tokens"]
            );
            assert_eq!(reply["prompt_tokens"], outcome.json()["usage"]["prompt_tokens"]);
            assert!(actual > 100 && expected.abs_diff(actual) <= count(&reply["block_size"]));
        }
    }
}
