//! Turns a chat request into the token ids that its model would see, from the model's own
//! `tokenizer.json` and chat template. Templates render as they do in Python's `transformers`.

mod chat;
mod hugging_face;
mod loader;
mod python_json;
mod python_text;
mod template;
mod tokenizer;

pub use chat::{Chat, ChatError};
pub use hugging_face::Hub;
pub use loader::{LoadError, Loading, load};
pub use tokenizer::{ChatTokenizer, EncodeError};
