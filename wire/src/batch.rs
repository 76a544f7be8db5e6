//! Builds an encoded `GatewayMessage` from encoded parts. Protobuf messages merge by
//! concatenation, so the filter can batch without decoding anything.

const LENGTH_DELIMITED: u8 = 2;
const CHANGES: u8 = 3 << 3 | LENGTH_DELIMITED;
const RECORDS: u8 = 4 << 3 | LENGTH_DELIMITED;

/// Adds an encoded change to an encoded message.
pub fn append_change(message: &mut Vec<u8>, change: &[u8]) {
    append(message, CHANGES, change);
}

/// Adds an encoded record to an encoded message.
pub fn append_record(message: &mut Vec<u8>, record: &[u8]) {
    append(message, RECORDS, record);
}

fn append(message: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
    message.push(tag);
    // A vector always has room.
    let _ = prost::encode_length_delimiter(bytes.len(), message);
    message.extend_from_slice(bytes);
}

/// Whether [`append_record`] alone could have built `message`. Anything else might spoil the
/// message that it is merged into.
pub fn holds_only_records(mut message: &[u8]) -> bool {
    while let [RECORDS, rest @ ..] = message {
        message = rest;
        match prost::decode_length_delimiter(&mut message).ok().and_then(|len| message.get(len..)) {
            Some(rest) => message = rest,
            None => return false,
        }
    }
    message.is_empty()
}
