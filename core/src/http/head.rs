//! What a request's headers say. Any of them may hold bytes that are not UTF-8.

mod caller;

use std::ops::Range;

use self::caller::{Claims, Rank};
use crate::admission::Tenant;
use crate::pick::Query;
use crate::refusal::ErrorShape;
use crate::request::{Api, RequestFacts, id_hash};
use crate::scan::{Operation, Work, classify};
use crate::settings::Settings;
use crate::{headers, mix};

/// Longer ids and names are cut, so that a client cannot inflate the records.
const MAX_TEXT_BYTES: usize = 256;
/// The most that a body is charged for when it could not be understood.
const MOST_UNREAD_BYTES: u32 = 128 << 10;
const MODELS_PATH: &str = "/v1/models";
/// The session headers of Claude Code, Codex and OpenCode. The first that is present counts, unless
/// the configured one is. Codex gives each sub-agent a thread of its own.
const SESSION_HEADERS: [&str; 5] =
    ["x-claude-code-session-id", "thread-id", "session-id", "session_id", "x-session-affinity"];
/// A sub-agent shares its parent's session id and little of its prompt.
const SUB_AGENT_HEADER: &str = "x-claude-code-agent-id";

/// What a request asks for.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every request is the large one")]
pub enum Kind {
    /// Not ours to route.
    Other,
    /// `GET /v1/models`
    ListModels,
    /// A request to find a replica for.
    Inference(Head),
}

/// Which models a request asks about.
#[derive(Debug)]
pub(crate) enum Listing {
    All,
    One(String),
}

/// A path that names the model, with its query.
#[derive(Debug)]
pub(crate) struct NamingPath {
    pub(crate) path: String,
    pub(crate) span: Range<usize>,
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
    pub(crate) operation: Operation,
    pub(crate) listing: Option<Listing>,
    pub(crate) error_shape: ErrorShape,
    /// A model that outranks the body's.
    pub(crate) model: Option<String>,
    pub(crate) naming_path: Option<NamingPath>,
    /// Whether the path alone says that the reply is streamed.
    streams: bool,
    /// The stored response that the path names.
    response: Option<u64>,
    /// Whether the body is compressed or multipart.
    pub(crate) opaque: bool,
    /// The content type of a form that can be read.
    pub(crate) form: Option<Vec<u8>>,
    /// Whether it opens a WebSocket, so that no body comes before the response.
    pub(crate) upgrades: bool,
    pub(crate) content_length: Option<u32>,
    pub(crate) tenant: Option<Tenant>,
    pub(crate) class: Rank,
    pub(crate) key_subject: u32,
    forbidden: Vec<&'static str>,
}

impl Kind {
    /// As [`Head::read`], for a caller that answers `GET /v1/models` by itself.
    pub fn of<'a>(
        all: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        settings: &Settings,
        covers: impl FnOnce(&str) -> bool,
    ) -> Self {
        let (head, path) = Head::parse(all, settings);
        match head.listing {
            Some(Listing::All) => Self::ListModels,
            _ if covers(&path) => Self::Inference(head),
            _ => Self::Other,
        }
    }
}

impl Head {
    /// Reads all of a request's headers, whose names must be in lower case. `covers` says whether a
    /// path, without its query or a trailing slash, is ours; if not, there is no head.
    pub fn read<'a>(
        all: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        settings: &Settings,
        covers: impl FnOnce(&str) -> bool,
    ) -> Option<Self> {
        let (head, path) = Self::parse(all, settings);
        covers(if head.listing.is_some() { MODELS_PATH } else { &path }).then_some(head)
    }

    fn parse<'a>(
        all: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        settings: &Settings,
    ) -> (Self, String) {
        let (mut head, mut claims) = (Self::default(), Claims::default());
        let (mut target, mut is_get, mut is_encoded) = (&[][..], false, false);
        let (mut session, mut sub_agent) = (None, None);
        for (name, value) in all {
            let is = |wanted: &&str| name == wanted.as_bytes();
            match name {
                b":path" => target = value,
                b":method" => is_get = value == b"GET",
                b"upgrade" => head.upgrades = value.eq_ignore_ascii_case(b"websocket"),
                b"anthropic-version" => head.error_shape = ErrorShape::Anthropic,
                b"content-encoding" => is_encoded |= !value.eq_ignore_ascii_case(b"identity"),
                b"content-type" => {
                    let kind = value.get(..10).unwrap_or_default();
                    head.form = kind.eq_ignore_ascii_case(b"multipart/").then(|| value.to_vec());
                }
                b"content-length" => {
                    head.content_length = str::from_utf8(value).ok().and_then(|n| n.parse().ok())
                }
                _ if value.is_empty() => {}
                _ if is(&headers::REQUEST_ID) => head.request_id = text(value),
                _ if is(&SUB_AGENT_HEADER) => sub_agent = Some(id_hash(value)),
                _ if is(&headers::SELECTED_MODEL) && settings.trust_selected_model => {
                    head.model = Some(text(value));
                }
                _ => claims.note(name, value),
            }
            let mut sessions =
                std::iter::once(settings.session_header.as_str()).chain(SESSION_HEADERS);
            if let Some(order) = sessions.position(|header| is(&header))
                && !value.is_empty()
                && session.is_none_or(|(best, _)| order <= best)
            {
                session = Some((order, value));
            }
        }

        if let Some((_, id)) = session {
            head.session = Some(sub_agent.map_or(id_hash(id), |agent| mix(id_hash(id), agent)));
            head.session_id = Some(text(id));
        }
        head.opaque = is_encoded || head.form.is_some();
        if is_encoded {
            head.form = None;
        }
        head.tenant = claims.tenant(&settings.queue);
        head.class = claims.class(head.tenant.as_ref(), &settings.queue);
        head.key_subject = claims.key_subject();
        head.forbidden = claims.forbidden(&settings.queue);
        let path = head.read_target(&String::from_utf8_lossy(target), is_get);
        (head, path)
    }

    /// Takes in the path and query, and returns the path alone.
    fn read_target(&mut self, target: &str, is_get: bool) -> String {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = path.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(path);
        if is_get && let Some(rest) = path.strip_prefix(MODELS_PATH) {
            self.listing = match rest.strip_prefix('/') {
                Some(name) => Some(Listing::One(unescape(name))),
                None => rest.is_empty().then_some(Listing::All),
            };
        }
        self.operation = Operation::of(path);
        self.api = self.operation.api;
        match self.operation.needs {
            Some(Api::Messages) => self.error_shape = ErrorShape::Anthropic,
            Some(Api::Generate) => self.error_shape = ErrorShape::Triton,
            _ => {}
        }
        let in_query = || query.split('&').rev().find_map(|pair| pair.strip_prefix("model="));
        let named = if self.upgrades { in_query() } else { classify(path).1 };
        if let Some(name) = named {
            let start = name.as_ptr().addr().wrapping_sub(target.as_ptr().addr());
            let span = start..start.wrapping_add(name.len());
            self.naming_path = Some(NamingPath { path: target.to_owned(), span });
            self.model.get_or_insert_with(|| unescape(name));
        }
        self.streams = path.ends_with("/generate_stream") || self.upgrades;
        if self.operation.work == Work::Free {
            let response =
                path.strip_prefix("/v1/responses/").and_then(|rest| rest.split('/').next());
            self.response = response.map(|id| id_hash(id.as_bytes()));
        }
        path.to_owned()
    }

    /// Whether it only asks which models there are.
    pub fn lists_models(&self) -> bool {
        self.listing.is_some()
    }

    /// The request's own headers that must not reach a replica, beyond [`headers::stripped`].
    pub fn forbidden_headers(&self) -> &[&'static str] {
        &self.forbidden
    }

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

    pub(crate) fn tenant_id(&self) -> u64 {
        self.tenant.as_ref().map_or(0, |tenant| id_hash(tenant.name.as_bytes()))
    }

    pub(crate) fn tenant_weight(&self) -> f64 {
        self.tenant.as_ref().map_or(1.0, |tenant| tenant.weight)
    }

    /// Whether its tenant may use a model that goes by any of `names`.
    pub(crate) fn may_use(&self, names: &[&str]) -> bool {
        let allowed = self.tenant.as_ref().map_or(&[][..], |tenant| &tenant.models);
        allowed.is_empty() || allowed.iter().any(|model| names.contains(&model.as_str()))
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..MAX_TEXT_BYTES).unwrap_or(bytes)).into_owned()
}

/// A model's name from a path or a query.
fn unescape(name: &str) -> String {
    text(&Vec::from_iter(percent_encoding::percent_decode_str(name).take(MAX_TEXT_BYTES)))
}
