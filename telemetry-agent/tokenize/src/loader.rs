//! Loads a tokenizer from a folder or a Hugging Face name, now or in the background.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::task::AbortHandle;

use crate::hugging_face::Hub;
use crate::tokenizer::ChatTokenizer;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// Why a tokenizer did not load.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The source names nothing.
    #[error("{0} is neither a folder nor a Hugging Face name such as owner/model")]
    NoSuchSource(String),
    /// The model could not be fetched, and no copy is cached.
    #[error("{name} is not a folder, is not cached, and was not fetched: {why}")]
    Download {
        /// The model.
        name: String,
        /// The cause.
        why: String,
    },
    /// A file is missing or malformed.
    #[error("cannot read {}: {why}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// The cause.
        why: String,
    },
    /// The folder has no chat template.
    #[error("{} has no chat template; add the engine's as chat_template.jinja", .0.display())]
    NoTemplate(PathBuf),
    /// The folder's chat template does not compile.
    #[error("the chat template in {} does not compile: {}", .0.display(), .1)]
    Template(PathBuf, String),
}

/// Loads from `source`, which is a folder if one has that path and otherwise a model's name.
pub async fn load(source: &str, hub: &Hub) -> Result<ChatTokenizer, LoadError> {
    let path = PathBuf::from(source);
    let folder = if path.is_dir() { path.clone() } else { hub.fetch(source).await? };
    tokio::task::spawn_blocking(move || ChatTokenizer::from_folder(&folder))
        .await
        .unwrap_or_else(|panic| Err(LoadError::File { path, why: panic.to_string() }))
}

/// A tokenizer that loads in the background, trying again until it succeeds or is dropped.
pub struct Loading {
    loaded: Arc<OnceLock<Arc<ChatTokenizer>>>,
    task: AbortHandle,
}

impl Loading {
    /// Starts loading, on the current runtime.
    pub fn start(source: String, hub: Hub) -> Self {
        let loaded = Arc::new(OnceLock::new());
        let slot = Arc::clone(&loaded);
        let task = tokio::spawn(async move {
            let mut wait = FIRST_RETRY;
            let mut reported = String::new();
            let tokenizer = loop {
                match load(&source, &hub).await.map_err(|error| error.to_string()) {
                    Ok(tokenizer) => break tokenizer,
                    Err(error) if error == reported => {}
                    Err(error) => {
                        tracing::warn!(%error, "the tokenizer did not load; still trying");
                        reported = error;
                    }
                }
                tokio::time::sleep(wait).await;
                wait = (wait * 2).min(LONGEST_RETRY);
            };
            slot.get_or_init(|| Arc::new(tokenizer));
            tracing::info!(source, "tokenizer loaded");
        });
        Self { loaded, task: task.abort_handle() }
    }

    /// The tokenizer, once it has loaded.
    pub fn get(&self) -> Option<Arc<ChatTokenizer>> {
        self.loaded.get().cloned()
    }
}

impl Drop for Loading {
    fn drop(&mut self) {
        self.task.abort();
    }
}
