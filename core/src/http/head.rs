//! What a request's headers say. Any of them may hold bytes that are not UTF-8.

use crate::headers;
use crate::pick::Query;
use crate::request::{Api, RequestFacts, id_hash};
use crate::scan::classify;
use crate::settings::Settings;

/// Longer ids and names are cut, so that a client cannot inflate the records.
const MAX_TEXT_BYTES: usize = 256;
/// The most that a body is charged for when it could not be understood.
const MOST_UNREAD_BYTES: u32 = 128 << 10;

/// What a request asks for.
#[derive(Debug)]
pub enum Kind {
    /// Not ours to route.
    Other,
    /// `GET /v1/models`
    ListModels,
    /// A request to find a replica for.
    Inference(Head),
}

/// What routing needs from the headers of an inference request.
#[derive(Debug, Default)]
pub struct Head {
    /// Its API, if it is one of those known.
    pub api: Option<Api>,
    /// Its id as records keep it; empty if it has none.
    pub request_id: String,
    /// Its session id as records keep it.
    pub session_id: Option<String>,
    session: Option<u64>,
    /// A model that outranks the body's.
    pub(crate) model: Option<String>,
    /// Whether the path alone says that the reply is streamed.
    streams: bool,
    /// The stored response that the path names.
    response: Option<u64>,
    /// Whether the body is compressed or multipart.
    pub(crate) opaque: bool,
    pub(crate) content_length: Option<u32>,
}

impl Kind {
    /// Reads all of a request's headers, whose names must be in lower case. `covers` says whether a
    /// path, without its query, is to be routed.
    pub fn of<'a>(
        all: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        settings: &Settings,
        covers: impl FnOnce(&str) -> bool,
    ) -> Self {
        let mut head = Head::default();
        let (mut path, mut is_get) = (&[][..], false);
        for (name, value) in all {
            let is = |wanted: &str| name == wanted.as_bytes();
            match name {
                b":path" => path = value.split(|byte| *byte == b'?').next().unwrap_or(value),
                b":method" => is_get = value == b"GET",
                b"content-encoding" => head.opaque |= !value.eq_ignore_ascii_case(b"identity"),
                b"content-type" => {
                    head.opaque |= value
                        .get(..10)
                        .is_some_and(|kind| kind.eq_ignore_ascii_case(b"multipart/"));
                }
                b"content-length" => {
                    head.content_length = str::from_utf8(value).ok().and_then(|n| n.parse().ok())
                }
                _ if is(headers::REQUEST_ID) => head.request_id = text(value),
                _ if is(headers::SELECTED_MODEL)
                    && settings.trust_selected_model
                    && !value.is_empty() =>
                {
                    head.model = Some(text(value));
                }
                _ => {}
            }
            if is(&settings.session_header) && !value.is_empty() {
                head.session = Some(id_hash(value));
                head.session_id = Some(text(value));
            }
        }

        let path = String::from_utf8_lossy(path);
        if is_get && path == "/v1/models" {
            return Self::ListModels;
        }
        if !covers(&path) {
            return Self::Other;
        }
        let (api, path_model) = classify(&path);
        head.api = api;
        head.model = head.model.or_else(|| path_model.map(|model| text(model.as_bytes())));
        head.streams = path.ends_with("/generate_stream");
        let response = path.strip_prefix("/v1/responses/").and_then(|rest| rest.split('/').next());
        head.response = response.map(|id| id_hash(id.as_bytes()));
        Self::Inference(head)
    }
}

impl Head {
    /// Adds what the headers say to what the body showed.
    pub fn complete(&self, facts: &mut RequestFacts) {
        facts.stream |= self.streams;
        facts.previous_response = facts.previous_response.or(self.response);
        // Multipart and compressed bodies are mostly not text, so their size says little.
        if facts.marks.is_empty() && !self.opaque {
            facts.prompt_bytes = self.content_length.unwrap_or(0).min(MOST_UNREAD_BYTES);
        }
    }

    /// The query for this request, from facts that [`Head::complete`] has seen.
    pub fn query<'a>(&'a self, facts: &'a RequestFacts, seed: u64) -> Query<'a> {
        Query {
            model: self.model.as_deref(),
            session: self.session,
            ..Query::new(facts, self.api, seed)
        }
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..MAX_TEXT_BYTES).unwrap_or(bytes)).into_owned()
}
