//! The part of a Chat Completions request that reaches a chat template, prepared as engines
//! prepare it.

use serde_json::{Map, Value, json};

/// The names under which clients send earlier reasoning, the standard one first.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Why a request is not a chat that can be tokenized. No variant quotes the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChatError {
    /// The request is malformed.
    #[error("{0}")]
    Invalid(&'static str),
    /// The request is valid, but its tokens cannot be told from its text.
    #[error("{0}")]
    Unsupported(&'static str),
}

/// A text-only chat.
#[derive(Clone, Debug)]
pub struct Chat {
    messages: Vec<Map<String, Value>>,
    /// The template's variables other than `messages`.
    variables: Map<String, Value>,
    pub(crate) add_special_tokens: bool,
}

impl Chat {
    /// Reads a Chat Completions body.
    pub fn from_request(body: &Map<String, Value>) -> Result<Self, ChatError> {
        let field = |key| body.get(key).filter(|value| !value.is_null());
        let messages = field("messages")
            .and_then(Value::as_array)
            .filter(|messages| !messages.is_empty())
            .ok_or(ChatError::Invalid("`messages` must be a list with at least one message"))?;
        let messages = messages.iter().map(prepare_message).collect::<Result<_, _>>()?;

        if field("chat_template").is_some() {
            return Err(ChatError::Unsupported("the request brings its own chat template"));
        }
        if field("continue_final_message") == Some(&Value::Bool(true)) {
            return Err(ChatError::Unsupported("the request continues its final message"));
        }

        let mut variables = Map::new();
        for key in ["tools", "documents"] {
            let list = match field(key) {
                None => Value::Null,
                Some(Value::Array(items)) if items.is_empty() => Value::Null,
                Some(list @ Value::Array(items)) if items.iter().all(Value::is_object) => {
                    list.clone()
                }
                Some(_) => {
                    return Err(ChatError::Invalid(
                        "`tools` and `documents` must be lists of objects",
                    ));
                }
            };
            variables.insert(key.to_owned(), list);
        }
        let flag = |key, default| field(key).and_then(Value::as_bool).unwrap_or(default);
        variables
            .insert("add_generation_prompt".to_owned(), flag("add_generation_prompt", true).into());
        if let Some(effort) = field("reasoning_effort") {
            variables.insert("reasoning_effort".to_owned(), effort.clone());
        }
        match field("chat_template_kwargs") {
            None => {}
            Some(Value::Object(extra)) => variables.extend(extra.clone()),
            Some(_) => return Err(ChatError::Invalid("`chat_template_kwargs` must be an object")),
        }
        Ok(Self { messages, variables, add_special_tokens: flag("add_special_tokens", false) })
    }

    /// A chat of one user message.
    pub(crate) fn of_user_content(content: Value) -> Result<Self, ChatError> {
        let messages = json!([{"role": "user", "content": content}]);
        Self::from_request(&Map::from_iter([("messages".to_owned(), messages)]))
    }

    pub(crate) fn has_tools(&self) -> bool {
        self.variables.get("tools").is_some_and(|tools| !tools.is_null())
    }

    /// The template's variables. For a template that cannot take a list of parts as content, the
    /// parts are joined by newlines.
    pub(crate) fn variables(&self, keep_parts: bool) -> Map<String, Value> {
        let messages = self.messages.iter().cloned().map(|mut message| {
            if !keep_parts && let Some(Value::Array(parts)) = message.get("content") {
                let texts: Vec<_> = parts.iter().filter_map(|part| part["text"].as_str()).collect();
                message.insert("content".to_owned(), texts.join("\n").into());
            }
            Value::Object(message)
        });
        let mut variables = self.variables.clone();
        variables.insert("messages".to_owned(), messages.collect());
        variables
    }
}

fn prepare_message(message: &Value) -> Result<Map<String, Value>, ChatError> {
    let mut message = message
        .as_object()
        .filter(|message| message.get("role").is_some_and(Value::is_string))
        .ok_or(ChatError::Invalid("each message must be an object with a `role`"))?
        .clone();
    // Templates cope with a missing key, but print a null one as "None".
    message.retain(|_, value| !value.is_null());
    if message.contains_key("audio") {
        return Err(ChatError::Unsupported("a message refers to audio"));
    }

    match message.entry("content").or_insert_with(|| "".into()) {
        Value::String(_) => {}
        Value::Array(parts) => {
            for part in parts {
                *part = json!({"type": "text", "text": text_of(part)?});
            }
        }
        _ => return Err(ChatError::Invalid("`content` must be a string or a list of parts")),
    }

    if let Some(reasoning) = REASONING_KEYS.iter().find_map(|key| message.get(*key)).cloned() {
        message.entry("thinking").or_insert_with(|| reasoning.clone());
        message.insert("reasoning_content".to_owned(), reasoning);
    }
    if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
        calls
            .iter_mut()
            .filter_map(|call| call.pointer_mut("/function/arguments"))
            .for_each(parse_arguments);
    }
    Ok(message)
}

fn text_of(part: &Value) -> Result<&str, ChatError> {
    let text = match part["type"].as_str() {
        Some("text" | "input_text" | "output_text") => &part["text"],
        Some("refusal") => &part["refusal"],
        Some(_) => return Err(ChatError::Unsupported("a message has content other than text")),
        None if part.is_object() => {
            return Err(ChatError::Unsupported("a message has a content part with no `type`"));
        }
        None => part,
    };
    text.as_str().ok_or(ChatError::Invalid("a text part has no text"))
}

/// The API carries a tool call's arguments as JSON text, while templates expect an object.
fn parse_arguments(arguments: &mut Value) {
    match arguments.as_str() {
        Some("") => *arguments = json!({}),
        Some(text) => {
            if let Ok(parsed) = serde_json::from_str(text) {
                *arguments = parsed;
            }
        }
        None => {}
    }
}
