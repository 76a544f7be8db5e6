//! Tells a hosted API from a replica. The format has no field for this, so it is judged from the
//! provider and the address.

use std::net::IpAddr;

use crate::address::Address;
use crate::format::Ref;
use crate::suggest::{closest, fold, quote};

/// The semantic router's self-hosted provider ids, and the engines that it has no id for.
const SELF_HOSTED: [&str; 16] = [
    "vllm",
    "sglang",
    "amd-atom",
    "atom",
    "triton",
    "tensorrt-llm",
    "trtllm",
    "llama.cpp",
    "openai-compatible",
    "anthropic-compatible",
    "ollama",
    "lm-studio",
    "lemonade",
    "xinference",
    "docker-model-runner",
    "nvidia-riva",
];

/// The values of the free-text `type` that name a hosted API.
const HOSTED_TYPES: [&str; 7] =
    ["openai", "anthropic", "azure-openai", "bedrock", "gemini", "vertex-ai", "minimax"];

/// Hosts that are hosted APIs whatever provider the ref gives.
const HOSTED_DOMAINS: [&str; 17] = [
    "api.anthropic.com",
    "api.cerebras.ai",
    "api.cohere.com",
    "api.deepinfra.com",
    "api.deepseek.com",
    "api.fireworks.ai",
    "api.groq.com",
    "api.minimax.io",
    "api.mistral.ai",
    "api.nvidia.com",
    "api.openai.com",
    "api.together.xyz",
    "api.x.ai",
    "googleapis.com",
    "openai.azure.com",
    "openrouter.ai",
    "router.huggingface.co",
];

/// Which semantic router a file was written for. Both call their format `v0.3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// Up to 0.3: `defaults.default_model`, and `type` on refs.
    Older,
    /// From 0.4: `defaults.model`, and a catalogue of provider ids.
    Newer,
    /// The file does not say.
    Unknown,
}

/// Why `written` is a hosted API, if it is one.
pub(crate) fn why_hosted(
    written: &Ref,
    address: Option<&Address>,
    dialect: Dialect,
) -> Option<String> {
    if written.engine.is_some() || written.discovery.is_some() {
        return None;
    }
    if let Some(address) = address.filter(|at| HOSTED_DOMAINS.iter().any(|d| within(&at.host, d))) {
        return Some(format!("hosted API at {}", address.host));
    }
    let private = address.is_some_and(|address| is_private(&address.host));
    let Some(provider) = written.provider.as_ref().filter(|provider| !provider.is_empty()) else {
        let kind = written.kind.as_ref().filter(|kind| HOSTED_TYPES.contains(&kind.as_str()))?;
        let by_url = written.endpoint.is_none() && !private;
        return by_url.then(|| format!("hosted API (type {}){HINT}", quote(kind)));
    };
    let id = fold(provider);
    // Before there were self-hosted ids, a local server was written as `provider: openai`.
    let local_openai = id == "openai" && private && dialect != Dialect::Newer;
    if local_openai || SELF_HOSTED.iter().any(|known| fold(known) == id) {
        return None;
    }
    let hint = closest(provider, SELF_HOSTED)
        .map_or(HINT.to_owned(), |known| format!("; did you mean `{known}`?"));
    Some(format!("hosted API (provider {}){hint}", quote(provider)))
}

const HINT: &str = "; set `engine` if this server is yours";

fn within(host: &str, domain: &str) -> bool {
    let before = host.trim_end_matches('.').strip_suffix(domain);
    before.is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

fn is_private(host: &str) -> bool {
    match host.parse() {
        Ok(IpAddr::V4(ip)) => ip.is_loopback() || ip.is_private(),
        Ok(IpAddr::V6(ip)) => ip.is_loopback() || ip.is_unique_local(),
        Err(_) => {
            let local = ["localhost", "local", "internal", "svc", "lan"];
            !host.contains('.') || local.iter().any(|domain| within(host, domain))
        }
    }
}
