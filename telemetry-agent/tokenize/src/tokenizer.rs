//! A model's tokenizer and chat templates, read from a folder in Hugging Face's layout.

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use crate::chat::Chat;
use crate::loader::LoadError;
use crate::template::Template;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// The files that a model may have beside [`TOKENIZER`] and [`CONFIG`].
pub(crate) const OPTIONAL_FILES: [&str; 4] =
    [SPECIAL_TOKENS, TEMPLATE, PROCESSOR_TEMPLATE, TOOL_TEMPLATE];

/// Tokenizing takes about a hundred bytes of memory for each byte of text.
const MAX_PROMPT_BYTES: usize = 4 << 20;

/// Why a chat has no tokens. The message never quotes the chat, though a template's may.
#[derive(Debug, thiserror::Error)]
pub enum EncodeError {
    /// The template raised an exception, failed, or used up its budget.
    #[error("the chat template refused the request ({})", .0.kind())]
    Template(#[source] minijinja::Error),
    /// The template made more text than is worth tokenizing.
    #[error("the chat template made a prompt of more than {MAX_PROMPT_BYTES} bytes")]
    TooLong,
    /// The tokenizer failed.
    #[error("the tokenizer failed")]
    Tokenizer(#[source] tokenizers::Error),
}

/// Turns chats into token ids for one model. Its methods are CPU-bound and block.
pub struct ChatTokenizer {
    tokenizer: Tokenizer,
    template: Template,
    tool_template: Option<Template>,
}

impl ChatTokenizer {
    /// Loads `tokenizer.json` and the chat template from `folder`.
    pub fn from_folder(folder: &Path) -> Result<Self, LoadError> {
        let unusable = |why: &dyn ToString| LoadError::File {
            path: folder.join(TOKENIZER),
            why: why.to_string(),
        };
        let mut tokenizer =
            Tokenizer::from_file(folder.join(TOKENIZER)).map_err(|error| unusable(&error))?;
        // Some files carry settings from training, which would cut or pad a prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| unusable(&error))?;

        let config = read_json(folder, CONFIG)?;
        let mut special_tokens = special_tokens_in(&read_json(folder, SPECIAL_TOKENS)?);
        special_tokens.extend(special_tokens_in(&config));
        let compile = |source: String| {
            Template::new(&source, &special_tokens)
                .map_err(|error| LoadError::Template(folder.to_owned(), error.to_string()))
        };

        let processor = read_json(folder, PROCESSOR_TEMPLATE)?;
        let source = read(folder, TEMPLATE)?
            .or_else(|| named_template(&config, "default"))
            .or_else(|| named_template(&processor, "default"))
            .ok_or_else(|| LoadError::NoTemplate(folder.to_owned()))?;
        let tool_source =
            read(folder, TOOL_TEMPLATE)?.or_else(|| named_template(&config, "tool_use"));
        Ok(Self {
            tokenizer,
            template: compile(source)?,
            tool_template: tool_source.map(compile).transpose()?,
        })
    }

    /// The prompt as text.
    pub fn render(&self, chat: &Chat) -> Result<String, EncodeError> {
        let for_tools = self.tool_template.as_ref().filter(|_| chat.has_tools());
        let prompt =
            for_tools.unwrap_or(&self.template).render(chat).map_err(EncodeError::Template)?;
        if prompt.len() > MAX_PROMPT_BYTES {
            return Err(EncodeError::TooLong);
        }
        Ok(prompt)
    }

    /// The prompt as token ids.
    pub fn encode(&self, chat: &Chat) -> Result<Vec<u32>, EncodeError> {
        let encoding = self.tokenizer.encode_fast(self.render(chat)?, chat.add_special_tokens);
        Ok(encoding.map_err(EncodeError::Tokenizer)?.get_ids().to_vec())
    }
}

fn read(folder: &Path, name: &str) -> Result<Option<String>, LoadError> {
    let path = folder.join(name);
    match fs::read_to_string(&path) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(LoadError::File { path, why: error.to_string() }),
    }
}

/// A missing file reads as null.
fn read_json(folder: &Path, name: &str) -> Result<Value, LoadError> {
    let Some(text) = read(folder, name)? else { return Ok(Value::Null) };
    serde_json::from_str(&text)
        .map_err(|error| LoadError::File { path: folder.join(name), why: error.to_string() })
}

/// `chat_template` is one template, or a list of named ones.
fn named_template(config: &Value, name: &str) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(list) => &list.iter().find(|entry| entry["name"] == name)?["template"],
        only if name == "default" => only,
        _ => return None,
    };
    template.as_str().map(str::to_owned)
}

/// Keys such as `bos_token`, whose value is the token's text or an object that holds it.
fn special_tokens_in(config: &Value) -> Map<String, Value> {
    let entries = config.as_object().into_iter().flatten();
    entries
        .filter(|(key, _)| key.ends_with("_token"))
        .filter_map(|(key, token)| {
            Some((key.clone(), token.as_str().or(token["content"].as_str())?.into()))
        })
        .collect()
}
