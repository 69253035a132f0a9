//! The items of a condition's operand, each with the source of its text.

use std::slice;

use jmespath::Variable;

use crate::json::Json;

pub struct Element {
    pub value: Json,
    pub source: Source,
}

/// The source of an element's text, which determines whether its wildcards are trusted.
#[derive(Clone)]
pub enum Source {
    /// The policy, a ConfigMap or a reply.
    Trusted,
    Request,
    /// A string of several segments, each with whether it comes from the request.
    Mixed(Vec<(String, bool)>),
}

/// How an operand is split into elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    /// The operand is one element, even if it is a list.
    None,
    List,
    /// A string that holds a JSON list is split too.
    ListOrJsonText,
}

pub fn split_items(operand: &Json, split: Split, source: Source) -> Vec<Element> {
    let parsed = operand
        .as_string()
        .filter(|text| split == Split::ListOrJsonText && text.trim_start().starts_with('['))
        .and_then(|text| Variable::from_json(text).ok());
    let items = match parsed.as_ref().unwrap_or(operand) {
        Variable::Array(items) if split != Split::None => items.as_slice(),
        _ => slice::from_ref(operand),
    };
    items.iter().map(|item| Element { value: item.clone(), source: source.clone() }).collect()
}

impl Element {
    pub fn has_request_wildcard(&self) -> bool {
        match &self.source {
            Source::Trusted => false,
            Source::Request => has_wildcard(&self.value),
            Source::Mixed(segments) => segments
                .iter()
                .any(|(text, is_request)| *is_request && has_wildcard_character(text)),
        }
    }
}

/// Whether a string at any depth of `value` has a `*` or a `?`.
pub fn has_wildcard(value: &Variable) -> bool {
    match value {
        Variable::String(text) => has_wildcard_character(text),
        Variable::Array(items) => items.iter().any(|item| has_wildcard(item)),
        Variable::Object(members) => members.values().any(|member| has_wildcard(member)),
        _ => false,
    }
}

fn has_wildcard_character(text: &str) -> bool {
    text.as_bytes().contains(&b'*') || text.as_bytes().contains(&b'?')
}
