//! Fetching and caching, against a mock hub on loopback.

mod common;

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use common::{hi, tokenizer_json};
use tempfile::TempDir;
use warmroute_tokenize::{Hub, Loading, load};

const MODEL: &str = "owner/model";

#[derive(Default)]
struct Repository {
    /// Also the text of its template, so that a render shows which commit was loaded.
    commit: &'static str,
    /// A file that fails with 500.
    broken: Option<&'static str>,
    /// For each download of the large file, whether it carried the token.
    downloads: Vec<bool>,
}

struct MockHub {
    endpoint: String,
    home: TempDir,
    repository: Arc<Mutex<Repository>>,
}

async fn serve(
    handler: impl Fn(Uri, HeaderMap) -> Response + Clone + Send + Sync + 'static,
) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let app =
        axum::Router::new().fallback(move |uri, headers| std::future::ready(handler(uri, headers)));
    tokio::spawn(async { axum::serve(listener, app).await });
    url
}

impl MockHub {
    /// A gated model whose large file is on a second server.
    async fn start() -> Self {
        let repository =
            Arc::new(Mutex::new(Repository { commit: "aaaaaaa", ..Repository::default() }));
        let shared = Arc::clone(&repository);
        let storage = serve(move |_, headers| {
            shared.lock().unwrap().downloads.push(headers.contains_key("authorization"));
            tokenizer_json().into_response()
        })
        .await;
        let shared = Arc::clone(&repository);
        let endpoint = serve(move |uri, headers| {
            let repository = shared.lock().unwrap();
            if headers.get("authorization").is_none_or(|token| token != "Bearer test-token") {
                return StatusCode::UNAUTHORIZED.into_response();
            }
            match uri.path().strip_prefix("/owner/model/resolve/main/") {
                file if file == repository.broken => {
                    StatusCode::INTERNAL_SERVER_ERROR.into_response()
                }
                Some("tokenizer_config.json") => {
                    ([("x-repo-commit", repository.commit)], "{}").into_response()
                }
                Some("tokenizer.json") => Redirect::temporary(&storage).into_response(),
                Some("chat_template.jinja") => repository.commit.into_response(),
                _ => StatusCode::NOT_FOUND.into_response(),
            }
        })
        .await;
        Self { endpoint, home: tempfile::tempdir().unwrap(), repository }
    }

    fn client(&self, overrides: &[(&str, &str)]) -> Hub {
        let home = self.home.path().to_str().unwrap();
        let defaults =
            [("HF_ENDPOINT", &*self.endpoint), ("HF_HOME", home), ("HF_TOKEN", "test-token")];
        Hub::from_variables(|name| {
            let mut variables = overrides.iter().chain(&defaults);
            variables.find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    async fn prompt(&self, overrides: &[(&str, &str)]) -> Result<String, String> {
        let tokenizer =
            load(MODEL, &self.client(overrides)).await.map_err(|error| error.to_string())?;
        Ok(tokenizer.render(&hi()).unwrap())
    }
}

#[tokio::test]
async fn each_commit_is_downloaded_once_and_the_token_stays_with_the_hub() {
    let hub = MockHub::start().await;
    assert_eq!(hub.prompt(&[]).await.unwrap(), "aaaaaaa");
    assert_eq!(hub.prompt(&[]).await.unwrap(), "aaaaaaa");
    hub.repository.lock().unwrap().commit = "bbbbbbb";
    assert_eq!(hub.prompt(&[]).await.unwrap(), "bbbbbbb");
    assert_eq!(hub.repository.lock().unwrap().downloads, [false, false]);
}

#[tokio::test]
async fn a_mirror_that_names_no_commit_is_read_afresh() {
    let hub = MockHub::start().await;
    for text in ["../first", "../second"] {
        hub.repository.lock().unwrap().commit = text;
        assert_eq!(hub.prompt(&[]).await.unwrap(), text);
    }
}

#[tokio::test]
async fn a_download_that_fails_part_way_leaves_the_last_whole_copy_in_use() {
    let hub = MockHub::start().await;
    hub.prompt(&[]).await.unwrap();
    *hub.repository.lock().unwrap() =
        Repository { commit: "bbbbbbb", broken: Some("chat_template.jinja"), downloads: vec![] };
    assert_eq!(hub.prompt(&[]).await.unwrap(), "aaaaaaa");
    hub.repository.lock().unwrap().broken = None;
    assert_eq!(hub.prompt(&[]).await.unwrap(), "bbbbbbb");
}

#[tokio::test]
async fn offline_it_reads_the_cache_that_python_fills_and_asks_nothing() {
    let hub = MockHub::start().await;
    let offline = [("HF_HUB_OFFLINE", "1")];
    assert!(hub.prompt(&offline).await.unwrap_err().contains("HF_HUB_OFFLINE is set"));

    let cache = hub.home.path().join("hub/models--owner--model");
    for (file, text) in [
        ("refs/main", "ccccccc"),
        ("snapshots/ccccccc/tokenizer.json", &tokenizer_json()),
        ("snapshots/ccccccc/chat_template.jinja", "from python"),
    ] {
        fs::create_dir_all(cache.join(file).parent().unwrap()).unwrap();
        fs::write(cache.join(file), text).unwrap();
    }
    assert_eq!(hub.prompt(&offline).await.unwrap(), "from python");
    assert!(hub.repository.lock().unwrap().downloads.is_empty());
}

#[tokio::test]
async fn refusals_name_the_fix() {
    let hub = MockHub::start().await;
    assert!(hub.prompt(&[("HF_TOKEN", "")]).await.unwrap_err().contains("set HF_TOKEN"));
    for source in ["../model", "/no/such/folder", "a/b/c", "owner/model?x", ""] {
        let error = load(source, &hub.client(&[])).await.err().unwrap();
        assert!(error.to_string().contains("neither a folder nor"), "{source}: {error}");
    }
}

#[tokio::test]
async fn background_loading_outlasts_an_outage() {
    let hub = MockHub::start().await;
    hub.repository.lock().unwrap().broken = Some("chat_template.jinja");
    let loading = Loading::start(MODEL.to_owned(), hub.client(&[]));
    let recovery = async {
        while hub.repository.lock().unwrap().downloads.len() < 2 {
            assert!(loading.get().is_none());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        hub.repository.lock().unwrap().broken = None;
        while loading.get().is_none() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), recovery).await.unwrap();
}
