//! Requests and replies.

use std::net::SocketAddr;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};
use warmroute_core::headers;
use warmroute_sim::replica::{HOLD, Hold, Replica, SERVED_BY};

use super::fleet::MODEL;
use super::wait::DEADLINE;

const OUTPUT_TOKENS: u32 = 4;

/// A client builder that uses no proxy, keeps its connections and gives up after a minute.
pub fn http_client() -> reqwest::ClientBuilder {
    // It fails only when a provider is in place already.
    #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Loading the system's roots is slow, and no test needs them.
    let builder = reqwest::Client::builder().tls_certs_only([]);
    builder.no_proxy().pool_idle_timeout(None).read_timeout(DEADLINE)
}

/// Text of `bytes` bytes that starts like no text from another seed.
pub fn text(seed: u64, bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let words = Vec::from_iter((0..64).map(|_| format!("{:07x} ", random.u32(..) >> 4)));
    let mut text = format!("{seed:x} ");
    while text.len() < bytes {
        text.push_str(&words[random.usize(..words.len())]);
    }
    text.truncate(bytes);
    text
}

/// A chat of one user message.
pub fn chat(content: &str) -> Request {
    Request::chat(json!([{"role": "user", "content": content}]))
}

/// A POST to make.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its path.
    pub path: String,
    /// Its headers.
    pub headers: HeaderMap,
    json: Value,
    raw: Option<Bytes>,
}

impl Request {
    /// A request with a JSON body.
    pub fn json(path: &str, json: Value) -> Self {
        let request = Self { path: path.to_owned(), headers: HeaderMap::new(), json, raw: None };
        request.header("content-type", "application/json")
    }

    /// A request with exactly this body.
    pub fn raw(path: &str, body: impl Into<Bytes>) -> Self {
        Self { raw: Some(body.into()), ..Self::json(path, Value::Null) }
    }

    /// A chat with [`MODEL`] that asks for a few tokens.
    pub fn chat(messages: Value) -> Self {
        let body = json!({"model": MODEL, "messages": messages, "max_tokens": OUTPUT_TOKENS});
        Self::json("/v1/chat/completions", body)
    }

    /// Sets a field of the JSON body.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.json[field] = value.into();
        self
    }

    /// Sets a header.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).expect("a header value");
        self.headers.insert(HeaderName::try_from(name).expect("a header name"), value);
        self
    }

    /// Asks for a stream that ends with usage.
    pub fn streamed(self) -> Self {
        self.with("stream", true).with("stream_options", json!({"include_usage": true}))
    }

    /// Asks for a stream that the replica holds until it is released.
    pub fn held(self, at: Hold) -> Self {
        self.streamed().header(HOLD, at.as_str())
    }

    /// The bytes of its body.
    pub fn body(&self) -> Bytes {
        self.raw.clone().unwrap_or_else(|| self.json.to_string().into())
    }

    /// Sends it to the server at `base`, and returns at the response headers.
    pub async fn open(&self, client: &reqwest::Client, base: &str) -> reqwest::Result<Stream> {
        let request = client.post(format!("{base}{}", self.path)).headers(self.headers.clone());
        request.body(self.body()).send().await.map(Stream::from)
    }
}

/// A response, with as much of its body as has been read.
#[derive(Clone, Debug)]
pub struct Reply {
    /// Its status.
    pub status: u16,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body.
    pub body: String,
}

impl Reply {
    /// A header's value, or the empty string.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// `x-warmroute-reason`.
    pub fn reason(&self) -> &str {
        self.header(headers::REASON)
    }

    /// `x-warmroute-freshness`.
    pub fn freshness(&self) -> &str {
        self.header(headers::FRESHNESS)
    }

    /// The simulated replica that made it, by that replica's own word.
    pub fn served_by(&self) -> Option<SocketAddr> {
        self.header(SERVED_BY).parse().ok()
    }

    /// Whether `replica` made it.
    pub fn is_from(&self, replica: &Replica) -> bool {
        self.served_by() == Some(replica.addr())
    }

    /// Its body as JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    /// The JSON events of a stream.
    pub fn events(&self) -> Vec<Value> {
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter_map(|data| serde_json::from_str(data).ok()).collect()
    }

    /// The prompt tokens that a chat or completion says came from the cache.
    pub fn cached_tokens(&self) -> Option<u64> {
        let last = self.events().pop().unwrap_or_else(|| self.json());
        last["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64()
    }
}

/// A response that is still arriving. Dropping it aborts the request.
#[derive(Debug)]
pub struct Stream {
    /// What has arrived.
    pub reply: Reply,
    response: reqwest::Response,
}

impl From<reqwest::Response> for Stream {
    fn from(response: reqwest::Response) -> Self {
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { reply: Reply { status, headers, body: String::new() }, response }
    }
}

impl Stream {
    /// The next piece of the body, or `None` at its end.
    pub async fn next(&mut self) -> reqwest::Result<Option<Bytes>> {
        let piece = self.response.chunk().await?;
        self.reply.body.push_str(&String::from_utf8_lossy(piece.as_deref().unwrap_or_default()));
        Ok(piece)
    }

    /// Reads to the end, or to the error that cut the body short.
    pub async fn try_finish(mut self) -> reqwest::Result<Reply> {
        while self.next().await?.is_some() {}
        Ok(self.reply)
    }

    /// Reads to the end.
    pub async fn finish(self) -> Reply {
        self.try_finish().await.expect("a whole body")
    }
}
