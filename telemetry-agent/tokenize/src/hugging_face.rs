//! Fetches a model's tokenizer files from Hugging Face, and keeps them on disk.
//!
//! Downloads go to a folder of our own: moving `refs/main` in the shared cache to a snapshot
//! without weights would break an engine that runs offline from it. That cache is only read.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::{Client, Response, StatusCode};
use tokio::fs;
use tokio::io::AsyncWriteExt;

use crate::loader::LoadError;
use crate::tokenizer::{CONFIG, OPTIONAL_FILES, TOKENIZER};

const MAX_FILE_BYTES: usize = 256 << 20;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Stands for the commit when a mirror does not name one.
const UNKNOWN_COMMIT: &str = "main";

type Failure = Box<dyn Error + Send + Sync>;

/// Where models come from and where they are kept.
#[derive(Clone)]
pub struct Hub {
    endpoint: String,
    token: Option<String>,
    own_cache: PathBuf,
    shared_cache: PathBuf,
    offline: bool,
}

impl Hub {
    /// Reads `HF_ENDPOINT`, `HF_TOKEN`, `HF_HOME`, `HF_HUB_CACHE` and `HF_HUB_OFFLINE`.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    /// As [`Hub::from_env`], with the variables from `lookup`.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| lookup(name).filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let home = path("HF_HOME").unwrap_or_else(|| {
            let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
            caches.unwrap_or_else(env::temp_dir).join("huggingface")
        });
        let endpoint = variable("HF_ENDPOINT");
        Self {
            endpoint: endpoint
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            token: variable("HF_TOKEN"),
            own_cache: home.join("warmroute"),
            shared_cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase())),
        }
    }

    /// A folder with the tokenizer files of the model `name`: the newest, or else the last seen.
    pub async fn fetch(&self, name: &str) -> Result<PathBuf, LoadError> {
        if !is_model_name(name) {
            return Err(LoadError::NoSuchSource(name.to_owned()));
        }
        let repository = format!("models--{}", name.replace('/', "--"));
        let own = self.own_cache.join(&repository);
        let why = if self.offline {
            "HF_HUB_OFFLINE is set".to_owned()
        } else {
            match self.download(name, &own).await {
                Ok(folder) => return Ok(folder),
                Err(failure) => with_causes(&*failure),
            }
        };
        for cache in [own, self.shared_cache.join(&repository)] {
            if let Some(folder) = current_snapshot(&cache).await {
                tracing::info!(model = name, why, "using the cached tokenizer");
                return Ok(folder);
            }
        }
        Err(LoadError::Download { name: name.to_owned(), why })
    }

    async fn download(&self, name: &str, cache: &Path) -> Result<PathBuf, Failure> {
        // It fails only when a provider is already in place.
        #[expect(deprecated, reason = "ring builds without CMake or a C++ toolchain")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // Large files redirect to a storage host. The client drops the token when it follows.
        let client = Client::builder()
            .user_agent(concat!("warmroute/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(STALL_TIMEOUT)
            .read_timeout(STALL_TIMEOUT)
            .build()?;
        let get = |file| self.get(&client, name, file);
        let missing = |file| format!("{} has no {file} for it", self.endpoint);

        let config = get(CONFIG).await?.ok_or_else(|| missing(CONFIG))?;
        let commit = config.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
        let commit = commit.filter(|commit| is_commit(commit)).unwrap_or(UNKNOWN_COMMIT).to_owned();
        let snapshots = cache.join("snapshots");
        let snapshot = snapshots.join(&commit);

        if commit == UNKNOWN_COMMIT || !snapshot.join(TOKENIZER).is_file() {
            fs::create_dir_all(&snapshots).await.map_err(|error| {
                format!("cannot create {}: {error}; set HF_HOME", snapshots.display())
            })?;
            // A snapshot appears whole or not at all.
            let partial = tempfile::tempdir_in(&snapshots)?;
            save(config, &partial.path().join(CONFIG)).await?;
            let tokenizer = get(TOKENIZER).await?.ok_or_else(|| missing(TOKENIZER))?;
            save(tokenizer, &partial.path().join(TOKENIZER)).await?;
            for file in OPTIONAL_FILES {
                if let Some(response) = get(file).await? {
                    save(response, &partial.path().join(file)).await?;
                }
            }
            if commit == UNKNOWN_COMMIT && snapshot.exists() {
                fs::remove_dir_all(&snapshot).await?;
            }
            // Another process may have finished the same download first.
            if let Err(error) = fs::rename(partial.path(), &snapshot).await
                && !snapshot.join(TOKENIZER).is_file()
            {
                return Err(error.into());
            }
        }
        // A read-only cache that already holds the snapshot is good enough.
        if fs::create_dir_all(cache.join("refs")).await.is_ok() {
            let _ = fs::write(cache.join("refs/main"), commit).await;
        }
        Ok(snapshot)
    }

    async fn get(
        &self,
        client: &Client,
        name: &str,
        file: &str,
    ) -> Result<Option<Response>, Failure> {
        let mut request = client.get(format!("{}/{name}/resolve/main/{file}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => Ok(Some(response)),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Err(format!(
                "{file} gave {status}; check the name, and set HF_TOKEN if the model is gated"
            )
            .into()),
            status => Err(format!("{file} gave {status}").into()),
        }
    }
}

async fn save(mut response: Response, path: &Path) -> Result<(), Failure> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder).await?;
    }
    let mut file = fs::File::create(path).await?;
    let mut size = 0;
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        size += chunk.len();
        if size > MAX_FILE_BYTES {
            return Err(format!("a file is larger than {} MiB", MAX_FILE_BYTES >> 20).into());
        }
        file.write_all(&chunk).await?;
    }
    Ok(file.sync_all().await?)
}

async fn current_snapshot(cache: &Path) -> Option<PathBuf> {
    let commit = fs::read_to_string(cache.join("refs/main")).await.ok()?;
    let folder = cache.join("snapshots").join(commit.trim());
    folder.join(TOKENIZER).is_file().then_some(folder)
}

fn is_model_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

fn is_commit(text: &str) -> bool {
    (7..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn with_causes(error: &dyn Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", with_causes(cause)),
        None => error.to_string(),
    }
}
