//! One chat template, in the Jinja environment that `transformers` sets up.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::{Map, json};

use crate::chat::Chat;
use crate::{python_json, python_text};

const NAME: &str = "chat_template";

/// A unit of fuel pays for one instruction or 64 bytes, so this bounds both the time and the
/// memory of a render.
const FUEL: u64 = 4_000_000;

pub(crate) struct Template {
    environment: Environment<'static>,
    /// Whether it reads content that is a list of parts, as multimodal templates do.
    takes_parts: bool,
}

impl Template {
    /// Compiles `source`. The special tokens become variables such as `bos_token`.
    pub(crate) fn new(
        source: &str,
        special_tokens: &Map<String, serde_json::Value>,
    ) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        // Debug mode would copy the prompt into errors.
        environment.set_debug(false);
        environment.set_fuel(Some(FUEL));
        environment.set_recursion_limit(100);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_filter("string", python_text::string);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python_text::string(value))?));
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        // Templates guard with `tools is iterable`, and in Python `None` is not.
        environment
            .add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), Serde(token));
        }
        // Jinja reads every line ending as a newline.
        environment
            .add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;

        let mut template = Self { environment, takes_parts: true };
        template.takes_parts = template.renders_parts_as_text();
        Ok(template)
    }

    pub(crate) fn render(&self, chat: &Chat) -> Result<String, Error> {
        self.environment.get_template(NAME)?.render(Serde(chat.variables(self.takes_parts)))
    }

    fn renders_parts_as_text(&self) -> bool {
        const TEXT: &str = "one\ttwo";
        // A template that merely prints the list shows the tab as an escape.
        Chat::of_user_content(json!([{"type": "text", "text": TEXT}]))
            .is_ok_and(|chat| self.render(&chat).is_ok_and(|prompt| prompt.contains(TEXT)))
    }
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

/// In UTC, which is the local time of an engine in a container.
fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, jiff::Timestamp::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// `{% generation %}` only marks text for training. A `with` block has the same scope and leaves
/// the same white space.
fn without_generation_tags(source: &str) -> String {
    let pieces = source.split_inclusive("%}").map(|piece| {
        let Some((text, tag)) = piece.rsplit_once("{%") else { return piece.to_owned() };
        match tag.trim_matches(|c: char| c.is_whitespace() || "-+%}".contains(c)) {
            "generation" | "endgeneration" => {
                format!("{text}{{%{}", tag.replace("generation", "with"))
            }
            _ => piece.to_owned(),
        }
    });
    pieces.collect()
}
