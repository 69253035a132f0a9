//! Compares the audit component's one-pass object parser with serde_json. The input is JSON text.

#![no_main]

#[path = "../../crates/audit-format/src/object/json.rs"]
mod json;

use libfuzzer_sys::fuzz_target;
use serde::de::IgnoredAny;
use serde_json::{Value, value::RawValue};

/// The depth at which the parser stores an array or an object as a JSON string.
const MAX_DEPTH: usize = 120;

fuzz_target!(|input: &[u8]| {
    let parsed = json::parse(input);
    let is_valid = |text: &&str| serde_json::from_str::<IgnoredAny>(text).is_ok();
    let Some(text) = str::from_utf8(input).ok().filter(is_valid) else {
        return assert!(parsed.is_err(), "accepted invalid JSON");
    };
    // `Value` is stricter than the grammar: it limits nesting depth and the range of numbers. It
    // also gives a special meaning to keys that start with `$serde_json`.
    let expected =
        serde_json::from_str::<Value>(text).ok().filter(|_| !text.contains("serde_json"));
    let mut expected = match expected {
        Some(Value::Object(fields)) => fields,
        Some(_) => return assert!(parsed.is_err(), "accepted a value that is not an object"),
        None => return,
    };
    let (fields, raw_fields) = parsed.expect("the JSON is a valid object");

    let metadata = expected.get_mut("metadata").and_then(Value::as_object_mut);
    let managed_fields = metadata.and_then(|metadata| metadata.remove("managedFields"));
    assert_eq!(parse_raw(raw_fields.managed_fields), managed_fields.unwrap_or_default());
    assert_eq!(parse_raw(raw_fields.status), expected.remove("status").unwrap_or_default());
    assert_equivalent(&fields.into(), &expected.into(), 0);
});

fn parse_raw(raw: Option<&RawValue>) -> Value {
    raw.map_or(Value::Null, |raw| serde_json::from_str(raw.get()).expect("raw text is valid JSON"))
}

fn assert_equivalent(actual: &Value, expected: &Value, depth: usize) {
    match (actual, expected) {
        (_, Value::Array(_) | Value::Object(_)) if depth == MAX_DEPTH => {
            let text = actual.as_str().expect("a collection at the depth limit is a string");
            assert_eq!(serde_json::from_str::<Value>(text).ok().as_ref(), Some(expected));
        }
        (Value::Array(actual), Value::Array(expected)) => {
            assert_eq!(actual.len(), expected.len());
            for (actual, expected) in actual.iter().zip(expected) {
                assert_equivalent(actual, expected, depth + 1);
            }
        }
        (Value::Object(actual), Value::Object(expected)) => {
            assert!(
                actual.keys().eq(expected.keys()),
                "{actual:?} has other keys than {expected:?}"
            );
            for (key, expected) in expected {
                assert_equivalent(&actual[key], expected, depth + 1);
            }
        }
        _ => assert_eq!(actual, expected),
    }
}
