//! Parses Kubernetes objects from YAML and JSON manifests.

use std::io::{self, Read};

use serde_json::Value;

const MAX_BYTES: usize = 32 << 20;

/// An error in reading or parsing a manifest.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The source could not be read.
    #[error(transparent)]
    Read(#[from] io::Error),
    /// The input exceeds the size limit.
    #[error("the input exceeds the limit of {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    /// The input is not valid UTF-8.
    #[error("invalid encoding; save it as UTF-8")]
    Encoding(#[from] std::str::Utf8Error),
    /// The input is not valid YAML or JSON, or exceeds a parser limit.
    #[error("{0}")]
    Syntax(String),
}

/// Reads all of `source` as UTF-8, and strips a byte-order mark.
pub fn read_text(source: impl Read) -> Result<String, Error> {
    let mut bytes = Vec::new();
    if source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    Ok(str::from_utf8(&bytes)?.trim_start_matches('\u{feff}').to_owned())
}

/// Parses the documents in `source`, and replaces each list with its items.
pub fn parse_objects(source: impl Read) -> Result<Vec<Value>, Error> {
    let text = read_text(source)?;
    let options = serde_saphyr::options! {
        // As in kubectl, a file mode such as 0644 is octal.
        legacy_octal_numbers: true,
        with_snippet: false,
        // `MAX_BYTES` already bounds these counts. Alias expansion keeps its default limit.
        budget: serde_saphyr::budget! {
            max_documents: MAX_BYTES,
            max_events: MAX_BYTES,
            max_nodes: MAX_BYTES,
        },
    };
    let documents: Vec<Value> = serde_saphyr::from_str_multiple_with_options(&text, options)
        .map_err(|error| Error::Syntax(format_syntax_error(&error, &text)))?;
    Ok(documents.into_iter().flat_map(flatten_lists).filter(|object| !object.is_null()).collect())
}

fn format_syntax_error(error: &serde_saphyr::Error, text: &str) -> String {
    let line_index = error.location().and_then(|location| location.line().checked_sub(1));
    let line = line_index.and_then(|index| text.lines().nth(index as usize));
    match line.is_some_and(|line| line.contains(": {{") || line.contains("- {{")) {
        true => format!("{error}; put a value that starts with {{{{ in quotes"),
        false => error.to_string(),
    }
}

/// As in kubectl, a document of any kind that has `items` is a list, and lists can be nested.
fn flatten_lists(mut document: Value) -> Vec<Value> {
    let is_named = document["metadata"]["name"].is_string();
    if document["items"].as_array().is_some_and(|items| !items.is_empty() || !is_named) {
        document = document["items"].take();
    }
    match document {
        Value::Array(items) => items.into_iter().flat_map(flatten_lists).collect(),
        single => vec![single],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_only_input_size_and_alias_expansion() {
        assert_eq!(parse_objects("kind: Pod\n---\n".repeat(2000).as_bytes()).unwrap().len(), 2000);
        assert!(matches!(parse_objects(io::repeat(b' ')), Err(Error::TooLarge)));

        let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(1000));
        let expanding = format!("a0: &a0 x\n{}", (1..9).map(level).collect::<String>());
        assert!(matches!(parse_objects(expanding.as_bytes()), Err(Error::Syntax(_))));
    }
}
