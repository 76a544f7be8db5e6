//! Where a prompt's token ids come from: the model's own tokenizer, or else its engine.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use warmroute_config::Config;
use warmroute_engines::tokenize::{Tokenized, tokenize};
use warmroute_tokenize::{ChatTokenizer, EncodeError, Hub, Loading};

use super::ProbePermit;
use super::rejection::{Code, Rejection};
use super::request;
use crate::lock;
use crate::replica::WatchedReplica;

/// The configured tokenizers, by their source.
pub(super) struct Tokenizers {
    loading: Arc<Mutex<HashMap<String, Loading>>>,
    _follower: AbortOnDropHandle<()>,
}

impl Tokenizers {
    /// Loads each tokenizer that the config names, now and after every edit.
    pub(super) fn follow(mut config: watch::Receiver<Arc<Config>>) -> Self {
        let loading: Arc<Mutex<HashMap<_, _>>> = Arc::default();
        let shared = loading.clone();
        let follower = tokio::spawn(async move {
            config.mark_changed();
            while config.changed().await.is_ok() {
                let config = config.borrow_and_update().clone();
                let wanted: Vec<_> = config.models.iter().flat_map(|m| &m.tokenizer).collect();
                let mut loading = lock(&shared);
                loading.retain(|source, _| wanted.contains(&source));
                for source in wanted {
                    let start = || Loading::start(source.clone(), Hub::from_env());
                    loading.entry(source.clone()).or_insert_with(start);
                }
            }
        });
        Self { loading, _follower: AbortOnDropHandle::new(follower) }
    }

    /// `None` until it has loaded.
    pub(super) fn get(&self, source: &str) -> Option<Arc<ChatTokenizer>> {
        lock(&self.loading).get(source)?.get()
    }
}

/// How `prompt_tokens` was found.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum TokenSource {
    Tokenizer,
    Engine,
    Estimate,
}

pub(super) enum Encoder {
    Local(Arc<ChatTokenizer>),
    Engine { replica: Arc<WatchedReplica>, timeout: Duration },
}

impl Encoder {
    pub(super) fn source(&self) -> TokenSource {
        match self {
            Self::Local(_) => TokenSource::Tokenizer,
            Self::Engine { .. } => TokenSource::Engine,
        }
    }

    /// The ids of the request that `body` makes, or `None` if the engine cannot say. Making a body
    /// copies a prompt, so that too is done off the async threads.
    pub(super) async fn encode(
        &self,
        permit: &ProbePermit,
        body: impl FnOnce() -> Map<String, Value> + Send + 'static,
    ) -> Result<Option<Vec<u32>>, Rejection> {
        match self {
            Self::Local(tokenizer) => {
                let tokenizer = tokenizer.clone();
                let encode = move || tokenizer.encode(&request::chat(&body())?).map_err(rejection);
                permit.run(encode).await?.map(Some)
            }
            Self::Engine { replica, timeout } => ask_engine(replica, *timeout, permit, body).await,
        }
    }
}

async fn ask_engine(
    replica: &WatchedReplica,
    timeout: Duration,
    permit: &ProbePermit,
    body: impl FnOnce() -> Map<String, Value> + Send + 'static,
) -> Result<Option<Vec<u32>>, Rejection> {
    let profile = replica.profile();
    let (Some(engine), Some(http)) = (profile.engine, replica.connection()) else {
        return Ok(None);
    };
    let chat = permit.run(move || {
        let mut body = body();
        // A model router may ask by a logical name, and send the served one only with the request.
        let mut names = profile.served_models.iter().chain(&profile.adapters);
        if !names.any(|name| body["model"] == *name)
            && let Some(served) = profile.served_models.first()
        {
            body["model"] = served.as_str().into();
        }
        Value::Object(body).to_string().into_bytes()
    });
    match tokenize(engine, &http.client, &http.base_url, chat.await?, timeout).await {
        Ok(Tokenized::Ids(ids)) => Ok(Some(ids)),
        Ok(Tokenized::Unsupported) => Ok(None),
        Ok(Tokenized::Refused) => Err(Code::InvalidRequest.because("the engine refused the chat")),
        Err(error) => {
            tracing::debug!(cause = error.cause, "the engine did not tokenize a probe");
            Ok(None)
        }
    }
}

fn rejection(error: EncodeError) -> Rejection {
    match error {
        EncodeError::Template(_) => {
            Code::InvalidRequest.because("the chat template refused the chat")
        }
        EncodeError::TooLong => Code::RequestTooLarge.because("the rendered prompt is too long"),
        EncodeError::Tokenizer(_) => Code::PreprocessingFailed.because("the tokenizer failed"),
    }
}
