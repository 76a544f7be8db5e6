//! What a request's headers say. Any of them may hold bytes that are not UTF-8.

use warmroute_core::headers;
use warmroute_core::request::{Api, id_hash};
use warmroute_core::scan::classify;
use warmroute_core::settings::Settings;

use crate::config::Config;
use crate::host::{self, Headers, MapType};

/// Longer ids and names are cut, so that a client cannot inflate the records.
const MAX_TEXT_BYTES: usize = 256;

pub(crate) enum Kind {
    /// Not ours to route.
    Other,
    ListModels,
    Inference(Head),
}

#[derive(Default)]
pub(crate) struct Head {
    pub(crate) api: Option<Api>,
    /// A model that outranks the body's.
    pub(crate) model: Option<String>,
    /// Whether the path alone says that the reply is streamed.
    pub(crate) streams: bool,
    /// The stored response that the path names.
    pub(crate) response: Option<u64>,
    /// Whether the body is compressed or multipart.
    pub(crate) opaque: bool,
    pub(crate) content_length: Option<u32>,
    pub(crate) request_id: String,
    pub(crate) session_id: Option<String>,
    pub(crate) session: Option<u64>,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.get(..MAX_TEXT_BYTES).unwrap_or(bytes)).into_owned()
}

/// Reads the request's headers, and removes any that steer. Generated config has stripped those
/// already, but a recipe for another host may not have.
pub(crate) fn read(config: &Config, settings: &Settings) -> Kind {
    let Some(all) = Headers::get(MapType::HttpRequestHeaders) else {
        headers::STRIPPED
            .iter()
            .for_each(|name| host::remove_header(MapType::HttpRequestHeaders, name));
        return Kind::Inference(Head::default());
    };
    let mut head = Head::default();
    let (mut path, mut is_get) = (&[][..], false);
    for (name, value) in all.iter() {
        let is = |wanted: &str| name == wanted.as_bytes();
        match name {
            b":path" => path = value.split(|byte| *byte == b'?').next().unwrap_or(value),
            b":method" => is_get = value == b"GET",
            b"content-encoding" => head.opaque |= !value.eq_ignore_ascii_case(b"identity"),
            b"content-type" => {
                head.opaque |=
                    value.get(..10).is_some_and(|kind| kind.eq_ignore_ascii_case(b"multipart/"));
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
            _ => {
                if let Some(stripped) = headers::STRIPPED.into_iter().find(|stripped| is(stripped))
                {
                    host::remove_header(MapType::HttpRequestHeaders, stripped);
                }
            }
        }
        if is(&settings.session_header) && !value.is_empty() {
            head.session = Some(id_hash(value));
            head.session_id = Some(text(value));
        }
    }

    let path = String::from_utf8_lossy(path);
    if is_get && path == "/v1/models" {
        return Kind::ListModels;
    }
    if !config.covers(&path) {
        return Kind::Other;
    }
    let (api, path_model) = classify(&path);
    head.api = api;
    head.model = head.model.or_else(|| path_model.map(|model| text(model.as_bytes())));
    head.streams = path.ends_with("/generate_stream");
    let response = path.strip_prefix("/v1/responses/").and_then(|rest| rest.split('/').next());
    head.response = response.map(|id| id_hash(id.as_bytes()));
    Kind::Inference(head)
}
