//! Asks an engine for the token ids of a chat.

use std::time::Duration;

use reqwest::Client;
use serde::Deserialize;
use serde_json::json;
use warmroute_config::EngineKind;

use crate::error::ScrapeError;
use crate::http::{Http, Reply};

/// What an engine made of a chat.
#[derive(Debug, PartialEq, Eq)]
pub enum Tokenized {
    /// Its token ids.
    Ids(Vec<u32>),
    /// The engine found the chat invalid.
    Refused,
    /// The engine does not tokenize chats.
    Unsupported,
}

/// Tokenizes `chat`, which is a Chat Completions body, with the engine's own template.
pub async fn tokenize(
    engine: EngineKind,
    client: &Client,
    base_url: &str,
    chat: Vec<u8>,
    timeout: Duration,
) -> Result<Tokenized, ScrapeError> {
    #[derive(Deserialize)]
    struct Rendered {
        prompt: String,
    }
    #[derive(Deserialize)]
    struct Encoded {
        tokens: Vec<u32>,
    }

    let http = Http::new(client, base_url, timeout);
    let is_invalid = |reply: &Reply| matches!(reply.status.as_u16(), 400 | 422);
    let reply = match engine {
        EngineKind::Vllm | EngineKind::Sglang => http.post("/tokenize", chat).await?,
        EngineKind::LlamaCpp => match http.post("/apply-template", chat).await? {
            reply if reply.status.is_success() => {
                let Rendered { prompt } = reply.decode()?;
                // The template leaves the start token to the tokenizer.
                let request = json!({"content": prompt, "add_special": true});
                http.post("/tokenize", request.to_string().into_bytes()).await?
            }
            reply => reply,
        },
        _ => return Ok(Tokenized::Unsupported),
    };
    // Older SGLang tokenizes only plain prompts, and finds every chat invalid.
    if reply.is_absent() || (is_invalid(&reply) && engine == EngineKind::Sglang) {
        return Ok(Tokenized::Unsupported);
    }
    if is_invalid(&reply) {
        return Ok(Tokenized::Refused);
    }
    let Encoded { tokens } = reply.success()?.decode()?;
    Ok(Tokenized::Ids(tokens))
}
