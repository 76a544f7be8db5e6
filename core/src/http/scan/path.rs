//! Tells the API from a request's path.

use crate::request::Api;

/// Matched at the end of the path, since gateways and engines add prefixes or drop the `/v1`.
const ENDINGS: [(&str, Api); 5] = [
    ("/chat/completions", Api::Chat),
    ("/completions", Api::Completions),
    ("/responses", Api::Responses),
    ("/messages", Api::Messages),
    ("/embeddings", Api::Embeddings),
];

/// The API that `path` belongs to and, for Triton, the model that it names. A query is ignored.
pub fn classify(path: &str) -> (Option<Api>, Option<&str>) {
    let path = path.split('?').next().unwrap_or(path).trim_end_matches('/');
    if let Some(&(_, api)) = ENDINGS.iter().find(|(ending, _)| path.ends_with(ending)) {
        return (Some(api), None);
    }
    let model = triton_model(path);
    (model.map(|_| Api::Generate), model)
}

/// Reads `/v2/models/{m}[/versions/{v}]/generate[_stream]`.
fn triton_model(path: &str) -> Option<&str> {
    let mut segments = path.rsplit('/');
    let backwards: [&str; 6] = std::array::from_fn(|_| segments.next().unwrap_or_default());
    match backwards {
        ["generate" | "generate_stream", model, "models", "v2", ..]
        | ["generate" | "generate_stream", _, "versions", model, "models", "v2"] => {
            Some(model).filter(|model| !model.is_empty())
        }
        _ => None,
    }
}
