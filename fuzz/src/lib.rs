//! What the fuzz targets share.

use warmroute_core::request::Api;

pub const APIS: [Option<Api>; 7] = [
    Some(Api::Chat),
    Some(Api::Completions),
    Some(Api::Responses),
    Some(Api::Messages),
    Some(Api::Embeddings),
    Some(Api::Generate),
    None,
];

/// Cuts `input` into chunks whose size depends on its length, so that mutations vary it.
pub fn chunks(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    input.chunks(1 + input.len() % 37)
}
