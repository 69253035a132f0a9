//! Finds the credentials in an object of any kind.

mod assignments;
mod commands;
mod embedded;
mod formats;
mod names;
#[cfg(test)]
mod tests;
mod values;

use std::ops::Range;

use serde_json::{Map, Value};

use self::{
    names::{CredentialName, KEYWORD},
    values::ValueFilter,
};
use super::findings::{Extent, Findings, replace_spans};

/// The maximum number of nested encodings and of documents embedded in strings.
const MAX_EMBEDDING_DEPTH: usize = 4;
/// The limit on decoded base64 and gzip data per object. A value over the limit is redacted whole.
const MAX_DECODED_BYTES: usize = 16 << 20;

/// In `{name: DB_PASSWORD, value: x}`, the first of these keys that is present names the value.
const NAME_KEYS: [&str; 4] = ["name", "key", "path", "header"];
const VALUE_KEYS: [&str; 4] = ["value", "values", "default", "defaultValue"];

/// If a mapping has one of these keys, its `secretKey` is a key of the referenced Secret.
const SECRET_REFERENCE_KEYS: [&str; 4] = ["secretName", "existingSecret", "remoteRef", "secretRef"];

/// Returns the scalars of `document` that are credentials or contain one.
pub fn find_credentials(document: &Map<String, Value>) -> Findings {
    let mut detector =
        Detector { findings: Findings::default(), depth: 0, decode_budget: MAX_DECODED_BYTES };
    detector.scan_mapping(document, None);
    detector.findings
}

struct Detector {
    findings: Findings,
    /// The number of strings that enclose the document being scanned.
    depth: usize,
    decode_budget: usize,
}

impl Detector {
    /// `name` is the classification of the key that `value` is stored under.
    fn scan_value(&mut self, value: &Value, name: Option<CredentialName>) {
        let extent = match value {
            Value::Object(fields) => return self.scan_mapping(fields, name),
            Value::Array(items) => return self.scan_list(items, name),
            Value::String(text) if name.is_some_and(|name| name.filter.matches(text)) => {
                Some(Extent::Whole)
            }
            Value::String(text) => self.scan_text(text),
            Value::Number(number) => {
                name.filter(|name| name.filter.matches(&number.to_string())).map(|_| Extent::Whole)
            }
            Value::Bool(_) | Value::Null => None,
        };
        if let Some(extent) = extent {
            self.findings.insert(value, extent);
        }
    }

    fn scan_mapping(&mut self, fields: &Map<String, Value>, parent: Option<CredentialName>) {
        let get_text = |key: &str| fields.get(key)?.as_str().filter(|text| !text.is_empty());
        for (key, value) in fields {
            let key = key.as_str();
            let is_secret_data = match key {
                "stringData" => value["type"] != "object",
                _ => key == "data" && get_text("kind") == Some("Secret"),
            };
            if is_secret_data {
                self.findings.insert_tree(value);
                continue;
            }
            // The description in an OpenAPI schema, as in a CRD.
            if key == "description"
                && value.is_string()
                && get_text("type").is_some_and(is_schema_type)
            {
                continue;
            }
            let paired_name = || NAME_KEYS.into_iter().find_map(get_text);
            let name = match CredentialName::parse(key) {
                Some(_) if is_secret_key_reference(key, fields) => None,
                None if VALUE_KEYS.contains(&key) => paired_name().and_then(CredentialName::parse),
                name => name,
            };
            self.scan_value(value, name.or_else(|| parent?.inherit(key)));
        }
    }

    fn scan_list(&mut self, items: &[Value], name: Option<CredentialName>) {
        let mut flag = None;
        for item in items {
            let text = item.as_str().unwrap_or_default();
            self.scan_value(item, flag.filter(|_| !text.starts_with("--")).or(name));
            let is_bare_flag = text.starts_with('-') && !text.contains(['=', ' ']);
            flag = if is_bare_flag { CredentialName::parse(text) } else { None };
        }
        if items.iter().any(|item| item.as_str().is_some_and(|text| text.starts_with('-'))) {
            self.scan_command(items);
        }
    }

    /// Scans a list such as `[redis-cli, -a, value]` as one command line.
    fn scan_command(&mut self, arguments: &[Value]) {
        let (mut line, mut offsets, mut spans) = (String::new(), Vec::new(), Vec::new());
        for argument in arguments {
            offsets.push(line.len());
            // A script is scanned separately.
            line.extend([
                argument.as_str().filter(|text| !text.contains(" -")).unwrap_or("_"),
                " ",
            ]);
        }
        commands::find_command_passwords(&line, &mut spans);
        for span in spans {
            let index = offsets.partition_point(|offset| *offset <= span.start) - 1;
            self.findings.insert(&arguments[index], Extent::Whole);
        }
    }

    fn scan_text(&mut self, text: &str) -> Option<Extent> {
        let mut spans = Vec::new();
        formats::find_known_formats(text, &mut spans);
        commands::find_command_passwords(text, &mut spans);
        let has_keyword = KEYWORD.is_match(text);
        if has_keyword {
            assignments::find_assigned_values(text, &mut spans);
        }
        let spans = merge_spans(spans);
        if self.depth < MAX_EMBEDDING_DEPTH {
            self.depth += 1;
            let has_unlocated_credential = self.has_encoded_credential(text)
                || has_keyword && self.has_credential_outside(text, &spans);
            self.depth -= 1;
            if has_unlocated_credential {
                return Some(Extent::Whole);
            }
        }
        (!spans.is_empty()).then_some(Extent::Spans(spans))
    }

    fn has_encoded_credential(&mut self, text: &str) -> bool {
        let Some(bytes) = embedded::decode_base64(text, self.decode_budget) else { return false };
        let is_over_budget = bytes.len() > self.decode_budget;
        self.decode_budget = self.decode_budget.saturating_sub(bytes.len());
        is_over_budget || str::from_utf8(&bytes).is_ok_and(|text| self.scan_text(text).is_some())
    }

    /// Whether `text` is JSON or YAML in which parsing finds a credential that `spans` do not cover.
    fn has_credential_outside(&mut self, text: &str, spans: &[Range<usize>]) -> bool {
        let masked = replace_spans(text, spans, |_| "null".to_owned());
        let documents = embedded::parse_documents(&masked)
            .or_else(|| if spans.is_empty() { None } else { embedded::parse_documents(text) });
        let outer_findings = std::mem::take(&mut self.findings);
        documents.iter().flatten().for_each(|document| self.scan_value(document, None));
        !std::mem::replace(&mut self.findings, outer_findings).is_empty()
    }
}

fn is_schema_type(name: &str) -> bool {
    ["array", "boolean", "integer", "number", "object", "string"].contains(&name)
}

fn is_secret_key_reference(key: &str, siblings: &Map<String, Value>) -> bool {
    let is_set = |key| siblings.get(key).is_some_and(|value| !value.is_null() && value != "");
    let is_random = siblings[key].as_str().is_some_and(|text| ValueFilter::Random.matches(text));
    key.ends_with("Key") && !is_random && SECRET_REFERENCE_KEYS.into_iter().any(is_set)
}

/// Sorts `spans`, merges overlapping spans and removes empty spans.
fn merge_spans(mut spans: Vec<Range<usize>>) -> Vec<Range<usize>> {
    spans.retain(|span| !span.is_empty());
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, previous| {
        let overlaps = next.start <= previous.end;
        if overlaps {
            previous.end = previous.end.max(next.end);
        }
        overlaps
    });
    spans
}
