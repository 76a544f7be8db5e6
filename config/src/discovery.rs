//! Checks a ref's `discovery` by Kubernetes' rules for names, so that a mistake shows offline.

use std::collections::BTreeMap;

use crate::error::Error;
use crate::format::Discovery;
use crate::resolved::{KubeDiscovery, KubeTarget};
use crate::suggest::quote;
use crate::value::{At, Word};

pub(crate) fn discovery(written: &At<Discovery>) -> Result<KubeDiscovery, Error> {
    let target = match (&written.service, &written.selector, &written.inference_pool) {
        (Some(service), None, None) => KubeTarget::Service(service.parse(short_name)?),
        (None, Some(selector), None) => KubeTarget::Pods(labels(selector)?),
        (None, None, Some(pool)) => KubeTarget::InferencePool(pool.parse(dotted_name)?),
        _ => return Err(written.error("needs exactly one of service, selector, inference_pool")),
    };
    Ok(KubeDiscovery {
        namespace: written.namespace.as_ref().map(|name| name.parse(short_name)).transpose()?,
        target,
        port: written.port.as_ref().map(|written| written.0.parse(port)).transpose()?,
    })
}

fn is_short_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len()) && text.chars().all(allowed) && text.trim_matches('-') == text
}

fn short_name(text: &str) -> Result<String, String> {
    if is_short_name(text) {
        return Ok(text.to_owned());
    }
    Err(format!(
        "{} is not a Kubernetes name; expected lower-case letters, digits and `-` \
        (the namespace and the port have keys of their own)",
        quote(text)
    ))
}

fn dotted_name(text: &str) -> Result<String, String> {
    text.split('.').try_for_each(|part| short_name(part).map(drop))?;
    Ok(text.to_owned())
}

fn port(text: &str) -> Result<String, String> {
    match text.parse::<u16>() {
        Ok(number @ 1..) => Ok(number.to_string()),
        _ if is_short_name(text) && text.contains(char::is_alphabetic) => Ok(text.to_owned()),
        _ => Err(format!("expected a port from 1 to 65535 or its name, found {}", quote(text))),
    }
}

fn labels(selector: &At<BTreeMap<String, Word>>) -> Result<BTreeMap<String, String>, Error> {
    if selector.is_empty() {
        return Err(selector.error("needs at least one label; none would select every pod"));
    }
    let plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let label = |(key, Word(value)): (&String, &Word)| {
        if key.is_empty() || !key.splitn(2, '/').all(plain) || !plain(value.required()?) {
            return Err(value.error("a label holds only letters, digits, `-`, `_` and `.`"));
        }
        Ok((key.clone(), value.value.clone()))
    };
    selector.iter().map(label).collect()
}
