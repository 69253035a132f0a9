//! Functions of strings.

use std::collections::HashSet;

use base64::{Engine, engine::general_purpose::STANDARD};

use super::{Arguments, Definition, FunctionError, FunctionResult, check_budget};
use crate::{
    json::{self, NODE_BYTES, boolean, string},
    pattern::Pattern,
};

pub const DEFINITIONS: &[Definition] = &[
    ("base64_decode", 1, base64_decode),
    ("base64_encode", 1, |arguments| Ok(string(STANDARD.encode(arguments.get_string(0)?)))),
    ("compare", 2, |arguments| {
        Ok(json::integer(arguments.get_string(0)?.cmp(arguments.get_string(1)?) as i8))
    }),
    ("equal_fold", 2, |arguments| {
        let (left, right) = (arguments.get_string(0)?, arguments.get_string(1)?);
        Ok(boolean(left.to_lowercase() == right.to_lowercase()))
    }),
    ("join", 2, join),
    ("path_canonicalize", 1, path_canonicalize),
    ("pattern_match", 2, |arguments| {
        Ok(boolean(Pattern::new(arguments.get_string(0)?)?.matches(&arguments.get_text(1)?)))
    }),
    ("replace", 4, |arguments| {
        replace(arguments, arguments.get_integer(3)?.try_into().unwrap_or(usize::MAX))
    }),
    ("replace_all", 3, |arguments| replace(arguments, usize::MAX)),
    ("split", 2, split),
    ("to_boolean", 1, |arguments| {
        let value = arguments.get_string(0)?.to_lowercase().parse();
        value.map(boolean).map_err(|_| FunctionError::ArgumentValue(0, "true or false"))
    }),
    ("to_lower", 1, |arguments| Ok(string(arguments.get_string(0)?.to_lowercase()))),
    ("to_upper", 1, |arguments| Ok(string(arguments.get_string(0)?.to_uppercase()))),
    ("trim", 2, |arguments| {
        let cutset: HashSet<char> = arguments.get_string(1)?.chars().collect();
        Ok(string(arguments.get_string(0)?.trim_matches(|character| cutset.contains(&character))))
    }),
    ("trim_prefix", 2, |arguments| {
        let text = arguments.get_string(0)?;
        Ok(string(text.strip_prefix(arguments.get_string(1)?).unwrap_or(text)))
    }),
    ("truncate", 2, |arguments| {
        let characters = arguments.get_string(0)?.chars();
        Ok(string(String::from_iter(characters.take(arguments.get_number(1)? as usize))))
    }),
];

fn base64_decode(arguments: Arguments) -> FunctionResult {
    let bytes = STANDARD.decode(arguments.get_string(0)?.replace(['\r', '\n'], ""));
    let bytes = bytes.map_err(|_| FunctionError::ArgumentValue(0, "base64"))?;
    Ok(string(String::from_utf8_lossy(&bytes)))
}

fn join(arguments: Arguments) -> FunctionResult {
    let separator = arguments.get_string(0)?;
    let parts = arguments.get_array(1)?.iter().map(|part| part.as_string().map(String::as_str));
    let parts: Option<Vec<_>> = parts.collect();
    let parts = parts.ok_or_else(|| arguments.build_type_error(1, "array[string]"))?;
    check_budget(parts.len(), separator.len())?;
    Ok(string(parts.join(separator)))
}

fn path_canonicalize(arguments: Arguments) -> FunctionResult {
    let path = arguments.get_string(0)?;
    let root = if path.starts_with('/') { "/" } else { "" };
    let mut components = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." if components.last().is_some_and(|last| *last != "..") => drop(components.pop()),
            ".." if !root.is_empty() => {}
            part => components.push(part),
        }
    }
    let canonical = root.to_owned() + &components.join("/");
    Ok(if canonical.is_empty() && !path.is_empty() { string(".") } else { string(canonical) })
}

fn replace(arguments: Arguments, limit: usize) -> FunctionResult {
    let (text, old, new) =
        (arguments.get_string(0)?, arguments.get_string(1)?, arguments.get_string(2)?);
    check_budget(text.matches(old).take(limit).count(), new.len())?;
    Ok(string(text.replacen(old, new, limit)))
}

fn split(arguments: Arguments) -> FunctionResult {
    let (text, separator) = (arguments.get_string(0)?, arguments.get_string(1)?);
    let parts = text.split(separator).filter(|part| !part.is_empty() || !separator.is_empty());
    check_budget(parts.clone().count(), NODE_BYTES)?;
    Ok(json::array(parts.map(string)))
}
