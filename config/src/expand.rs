//! The semantic router's variable expansion: `$VAR`, `${VAR}`, `${VAR:-default}`, `${VAR-default}`
//! and `$$`.

/// Text with its variables filled in.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Expanded {
    pub(crate) text: String,
    /// The first variable that was neither set nor given a default. It expanded to nothing.
    pub(crate) unset: Option<String>,
}

pub(crate) fn expand(mut rest: &str, variable: impl Fn(&str) -> Option<String>) -> Expanded {
    let mut expanded = Expanded { text: String::new(), unset: None };
    while let Some((before, after)) = rest.split_once('$') {
        expanded.text.push_str(before);
        let Some((name, default, after)) = reference(after) else {
            expanded.text.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
            continue;
        };
        rest = after;
        let value = match (variable(name), default.strip_prefix(":-"), default.strip_prefix('-')) {
            (Some(value), Some(default), _) if value.is_empty() => default.to_owned(),
            (Some(value), ..) => value,
            (None, Some(default), _) | (None, _, Some(default)) => default.to_owned(),
            (None, None, None) => {
                expanded.unset.get_or_insert_with(|| name.to_owned());
                continue;
            }
        };
        expanded.text.push_str(&value);
    }
    expanded.text.push_str(rest);
    expanded
}

/// Splits what follows a `$` into a name, its default with the operator, and the rest.
fn reference(text: &str) -> Option<(&str, &str, &str)> {
    let Some(braced) = text.strip_prefix('{') else {
        return split_name(text).map(|(name, rest)| (name, "", rest));
    };
    let (inside, rest) = braced.split_once('}')?;
    let (name, default) = split_name(inside)?;
    (default.is_empty() || default.starts_with('-') || default.starts_with(":-"))
        .then_some((name, default, rest))
}

fn split_name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_').then(|| text.split_at(end))
}

/// Says that a variable is unset. A name that does not look like a variable's is left out: it may
/// be a key pasted in the wrong field, or the part of one that follows a `$`.
pub(crate) fn not_set(name: &str) -> String {
    if name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_') {
        format!("the environment variable {name} is not set")
    } else {
        "the environment variable that it names is not set (a literal `$` is written `$$`)".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variable(name: &str) -> Option<String> {
        [("HOST", "gpu-1"), ("EMPTY", ""), ("NESTED", "$HOST")]
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, value)| (*value).to_owned())
    }

    #[test]
    fn every_form_expands() {
        for (written, text) in [
            ("$HOST:80", "gpu-1:80"),
            ("${HOST}a", "gpu-1a"),
            ("${PORT:-80}", "80"),
            ("${PORT-80}", "80"),
            ("${EMPTY:-80}", "80"),
            ("${EMPTY-80}", ""),
            ("${HOST:-a-b:1}", "gpu-1"),
            ("$$HOST", "$HOST"),
            ("$NESTED", "$HOST"),
            ("5$ and $1 and ${HOST", "5$ and $1 and ${HOST"),
        ] {
            assert_eq!(expand(written, variable), Expanded { text: text.into(), unset: None });
        }
    }

    #[test]
    fn an_unset_variable_is_empty_and_reported() {
        let expected = Expanded { text: ":80".into(), unset: Some("NOPE".into()) };
        assert_eq!(expand("${NOPE}:80", variable), expected);
    }
}
