//! A server that answers each path as it is told to, and the rest as `*`, or with 404.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

type Answer = Arc<dyn Fn() -> Response + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Scripted {
    pub(crate) address: SocketAddr,
    answers: Arc<Mutex<HashMap<String, Answer>>>,
    /// The path and the `Authorization` header of each request.
    seen: Arc<Mutex<Vec<(String, bool)>>>,
}

impl Scripted {
    pub(crate) async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = Self { address, answers: Arc::default(), seen: Arc::default() };
        let shared = server.clone();
        let routes = axum::Router::new().fallback(move |request: Request| {
            let path = request.uri().path().to_owned();
            let answers = shared.answers.lock().unwrap();
            let answer = answers.get(&path).or(answers.get("*")).cloned();
            shared
                .seen
                .lock()
                .unwrap()
                .push((path, request.headers().contains_key("authorization")));
            std::future::ready(
                answer.map_or(StatusCode::NOT_FOUND.into_response(), |answer| answer()),
            )
        });
        tokio::spawn(async { axum::serve(listener, routes).await });
        server
    }

    /// A healthy vLLM with one request waiting.
    pub(crate) async fn vllm() -> Self {
        let server = Self::start().await;
        server.answer("/health", "");
        server.answer("/metrics", "vllm:num_requests_waiting 1\n");
        server
    }

    pub(crate) fn answer(
        &self,
        path: &str,
        with: impl IntoResponse + Clone + Send + Sync + 'static,
    ) {
        self.answer_by(path, move || with.clone().into_response());
    }

    pub(crate) fn answer_by(&self, path: &str, by: impl Fn() -> Response + Send + Sync + 'static) {
        self.answers.lock().unwrap().insert(path.to_owned(), Arc::new(by));
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub(crate) fn hits(&self, path: &str) -> usize {
        self.seen().iter().filter(|(seen, _)| seen == path).count()
    }

    pub(crate) fn seen(&self) -> Vec<(String, bool)> {
        self.seen.lock().unwrap().clone()
    }
}
