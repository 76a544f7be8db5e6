//! The request formats: what a value means, given where it stands.

use super::prompt::Section;
use crate::request::Api;

/// The meaning of the next value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Slot {
    /// The whole body.
    #[default]
    Body,
    Ignored,
    Model,
    Stream,
    PreviousResponse,
    /// A list of messages, or the text of one from the user.
    Messages,
    Message,
    Role,
    /// The content of a system message.
    System,
    /// A text, or a list of content parts.
    Content,
    Part,
    /// The `type` of a message or part.
    Type,
    /// A part's text.
    Text,
    /// Content inside a tool's result. It is hashed whole, but may hold media.
    InnerContent,
    InnerPart,
    /// A text, a list of token ids, or a list of either.
    Inputs,
    Input,
    /// Anything else that reaches the model. It is hashed whole.
    Value,
}

/// The meaning of a top-level field, and the section of the prompt that it fills.
pub(super) fn of_body_field(api: Option<Api>, key: &[u8]) -> (Slot, Option<Section>) {
    use Api::*;
    let (slot, section) = match (api, key) {
        (_, b"model") => return (Slot::Model, None),
        (_, b"stream") => return (Slot::Stream, None),
        (Some(_), b"cache_salt") => (Slot::Value, Section::CacheSalt),
        (Some(_), b"extra_key") => (Slot::Value, Section::ExtraKey),
        (Some(Chat | Responses | Messages), b"tools") => (Slot::Value, Section::Tools),
        (Some(Chat), b"functions") => (Slot::Value, Section::Functions),
        (Some(Messages), b"system") | (Some(Responses), b"instructions") => {
            (Slot::System, Section::System)
        }
        (Some(Responses), b"previous_response_id") => {
            (Slot::PreviousResponse, Section::PreviousResponse)
        }
        (Some(Chat | Messages | Embeddings), b"messages") | (Some(Responses), b"input") => {
            (Slot::Messages, Section::Messages)
        }
        (Some(Completions), b"prompt")
        | (Some(Embeddings), b"input")
        | (Some(Generate), b"text_input") => (Slot::Inputs, Section::Inputs),
        _ => return (Slot::Ignored, None),
    };
    (slot, Some(section))
}

/// Whether a `type` says only what leaving it out would.
pub(super) fn is_default_type(name: &[u8]) -> bool {
    matches!(name, b"text" | b"input_text" | b"output_text" | b"message")
}

/// Whether a part with this `type`, or with a member of this name, is media.
pub(super) fn names_media(name: &[u8]) -> bool {
    matches!(
        name,
        b"image"
            | b"image_url"
            | b"image_embeds"
            | b"input_image"
            | b"audio"
            | b"audio_url"
            | b"input_audio"
            | b"video"
            | b"video_url"
            | b"file"
            | b"input_file"
            | b"document"
    )
}
