//! Replicas that answer at once, so that the gateway is all that is measured.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};
use futures::{StreamExt, stream};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use warmroute_sim::replica::{Kind, Spec};
use warmroute_tests::harness::{http_client, replica};

/// The tokens of a streamed reply.
pub(crate) const CHUNKS: usize = 200;
/// Long enough that Envoy reads each chunk by itself, as it does from a real engine.
const CHUNK_PERIOD: Duration = Duration::from_millis(10);

const REPLY: &str = r#"{"id":"chatcmpl-1","object":"chat.completion","created":1,"model":"simulated","choices":[{"index":0,"message":{"role":"assistant","content":"Done."},"finish_reason":"stop"}],"usage":{"prompt_tokens":250,"completion_tokens":2,"total_tokens":252,"prompt_tokens_details":{"cached_tokens":0}}}"#;
const CHUNK: &str = "data: {\"id\":\"chatcmpl-1\",\"object\":\"chat.completion.chunk\",\"created\":1,\"model\":\"simulated\",\"choices\":[{\"index\":0,\"delta\":{\"content\":\" token\"},\"finish_reason\":null}],\"usage\":null}\n\n";

/// Listeners that stop when this is dropped.
pub(crate) struct Backends {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) scrape_bytes: usize,
    _servers: JoinSet<std::io::Result<()>>,
}

/// Starts `count` listeners, which serve an idle simulated vLLM's full-size telemetry.
pub(crate) async fn start(count: usize) -> anyhow::Result<Backends> {
    let original = replica(Spec { full_scrape: true, ..Spec::quick(Kind::Vllm) });
    let client = http_client().build()?;
    let mut app = Router::new().route("/v1/chat/completions", post(answer));
    let mut scrape_bytes = 0;
    for path in ["/health", "/version", "/v1/models", "/metrics"] {
        let body = client.get(format!("{}{path}", original.url())).send().await?.bytes().await?;
        scrape_bytes = scrape_bytes.max(body.len());
        app = app.route(path, get(async move || body));
    }
    let (mut addresses, mut servers) = (Vec::new(), JoinSet::new());
    for _ in 0..count {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        addresses.push(listener.local_addr()?);
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |socket| _ = socket.set_nodelay(true));
        servers.spawn(axum::serve(listener, app.clone()).into_future());
    }
    Ok(Backends { addresses, scrape_bytes, _servers: servers })
}

async fn answer(body: Bytes) -> impl axum::response::IntoResponse {
    if memchr::memmem::find(&body, br#""stream":true"#).is_none() {
        return ([(CONTENT_TYPE, "application/json")], Body::from(REPLY));
    }
    let chunks = stream::iter(0..CHUNKS).then(async |_| {
        tokio::time::sleep(CHUNK_PERIOD).await;
        Ok::<_, Infallible>(Bytes::from_static(CHUNK.as_bytes()))
    });
    let done = stream::iter([Ok(Bytes::from_static(b"data: [DONE]\n\n"))]);
    ([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(chunks.chain(done)))
}
