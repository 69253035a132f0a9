//! Functions of regular expressions, which run in linear time.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use regex::{NoExpand, Regex, RegexBuilder};

use super::{Arguments, Definition, FunctionError, FunctionResult, check_budget};
use crate::{jmespath::error::ExpressionError, json};

const MAX_PATTERN_BYTES: usize = 8 << 10;
const MAX_COMPILED_BYTES: usize = 512 << 10;
const MAX_CACHED_COUNT: usize = 128;

pub const DEFINITIONS: &[Definition] = &[
    ("regex_match", 2, |arguments| {
        Ok(json::boolean(get_cached_regex(arguments)?.is_match(&arguments.get_text(1)?)))
    }),
    ("regex_replace_all", 3, |arguments| replace(arguments, true)),
    ("regex_replace_all_literal", 3, |arguments| replace(arguments, false)),
];

thread_local! {
    static CACHE: RefCell<HashMap<String, Rc<Regex>>> = RefCell::default();
}

/// Validates a pattern that is a literal in the policy.
pub fn validate_pattern(pattern: &str) -> Result<(), ExpressionError> {
    compile(pattern).map(drop).map_err(|error| {
        // The last line of the `regex` crate's multi-line message is the cause.
        let message = error.to_string();
        let cause = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
        ExpressionError::InvalidRegex(cause.to_owned())
    })
}

fn get_cached_regex(arguments: Arguments) -> Result<Rc<Regex>, FunctionError> {
    let pattern = arguments.get_string(0)?;
    CACHE.with_borrow_mut(|cache| {
        if let Some(regex) = cache.get(pattern) {
            return Ok(regex.clone());
        }
        let regex = compile(pattern).map(Rc::new);
        let regex = regex.map_err(|_| FunctionError::ArgumentValue(0, "a regular expression"))?;
        if cache.len() >= MAX_CACHED_COUNT {
            cache.clear();
        }
        cache.insert(pattern.to_owned(), regex.clone());
        Ok(regex)
    })
}

fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    if pattern.len() > MAX_PATTERN_BYTES {
        let message = format!("the pattern is over {} KiB", MAX_PATTERN_BYTES >> 10);
        return Err(regex::Error::Syntax(message));
    }
    let mut builder = RegexBuilder::new(&rewrite_ascii_classes(pattern));
    builder.size_limit(MAX_COMPILED_BYTES).dfa_size_limit(MAX_COMPILED_BYTES).nest_limit(32);
    builder.build()
}

/// Policies are written for Go, where `\d`, `\s`, `\w` and `\b` match only ASCII.
fn rewrite_ascii_classes(pattern: &str) -> String {
    let mut rewritten = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match (character == '\\').then(|| characters.next()).flatten() {
            Some('d') => rewritten += "[[:digit:]]",
            Some('D') => rewritten += "[[:^digit:]]",
            Some('s') => rewritten += "[[:space:]]",
            Some('S') => rewritten += "[[:^space:]]",
            Some('w') => rewritten += "[[:word:]]",
            Some('W') => rewritten += "[[:^word:]]",
            Some('b') => rewritten += r"(?-u:\b)",
            Some(literal @ ('<' | '>')) => rewritten.push(literal),
            escaped => rewritten.extend([character].into_iter().chain(escaped)),
        }
    }
    rewritten
}

fn replace(arguments: Arguments, expand: bool) -> FunctionResult {
    let (regex, text, new) =
        (get_cached_regex(arguments)?, arguments.get_text(1)?, arguments.get_text(2)?);
    check_budget(regex.find_iter(&text).count(), new.len())?;
    if !expand {
        return Ok(json::string(regex.replace_all(&text, NoExpand(&new))));
    }
    check_budget(new.matches('$').count(), text.len())?;
    Ok(json::string(regex.replace_all(&text, &*new)))
}
