//! Compares the policy engine's lazy JSON scanner and its field projection with serde_json.
//!
//! The input's first line is the path to split along, such as `request.object`. The second line
//! lists field masks, such as `a.b,c*;d`: `;` separates masks, `,` separates the paths of a mask,
//! and a trailing `*` selects the whole value. The rest is the JSON text.

#![no_main]

#[allow(dead_code, reason = "the projection calls only the constructors")]
#[path = "../../crates/policy-engine/src/json.rs"]
mod json;

#[allow(dead_code, reason = "the target calls only the parsers")]
#[path = "../../crates/policy-engine/src/request"]
mod request {
    pub mod lazy_json;
    pub mod projection;
}

use libfuzzer_sys::fuzz_target;
use request::{
    lazy_json::LazyJson,
    projection::{FieldMask, FieldMaskUnion},
};
use serde::de::IgnoredAny;
use serde_json::Value;

/// The keys of a path in a mask, and whether the path selects the whole value at its end.
type Selector<'a> = (&'a [&'a str], bool);

fuzz_target!(|input: &str| {
    let [split_path, masks, text] = input.splitn(3, '\n').collect::<Vec<_>>()[..] else { return };
    let split_path = split_keys(split_path);
    let lazy = LazyJson::parse(text, &split_path);
    if let Err(error) = serde_json::from_str::<IgnoredAny>(text) {
        return assert!(lazy.is_err(), "accepted invalid JSON: {error}");
    }
    // `Value` is stricter than the grammar: it limits nesting depth and the range of numbers. It
    // also gives a special meaning to keys that start with `$serde_json`.
    let expected =
        serde_json::from_str::<Value>(text).ok().filter(|_| !text.contains("serde_json"));
    let Some(expected) = expected else { return };
    let lazy = lazy.expect("the JSON is valid");

    let mut paths = Vec::new();
    let masks: Vec<_> = masks.split(';').map(|mask| parse_mask(mask, &mut paths)).collect();
    let selectors: Vec<_> = paths.iter().map(|(keys, all)| (keys.as_slice(), *all)).collect();
    let projected = FieldMaskUnion::from_iter(&masks).parse(&lazy).expect("the JSON is valid");
    let projected = serde_json::to_value(&projected).expect("a parsed value is valid JSON");
    assert_eq!(normalize_numbers(projected), normalize_numbers(project(&expected, &selectors)));

    for (keys, _) in selectors {
        let expected = keys.iter().try_fold(&expected, |value, key| value.get(key));
        let expected = expected.filter(|value| !value.is_null());
        assert_eq!(lazy.get_path(keys).map(convert_to_value).as_ref(), expected, "{keys:?}");
    }
});

fn split_keys(path: &str) -> Vec<&str> {
    path.split_terminator('.').collect()
}

/// Builds the mask that `text` describes, and appends its paths to `paths`.
fn parse_mask<'a>(text: &'a str, paths: &mut Vec<(Vec<&'a str>, bool)>) -> FieldMask {
    let mut mask = FieldMask::default();
    for path in text.split(',') {
        let (keys, selects_all) = (split_keys(path.trim_end_matches('*')), path.ends_with('*'));
        let leaf = mask.insert_path(&keys);
        if selects_all {
            leaf.select_all();
        }
        paths.push((keys, selects_all));
    }
    mask
}

/// The reference projection: removes the object members that no selector leads to.
fn project(value: &Value, selectors: &[Selector]) -> Value {
    match value {
        _ if selectors.contains(&(&[], true)) => value.clone(),
        Value::Array(items) => items.iter().map(|item| project(item, selectors)).collect(),
        Value::Object(members) => (members.iter())
            .filter_map(|(key, member)| {
                let nested: Vec<_> = (selectors.iter())
                    .filter_map(|(keys, all)| Some((keys.strip_prefix(&[key.as_str()])?, *all)))
                    .collect();
                (!nested.is_empty()).then(|| (key, project(member, &nested)))
            })
            .collect(),
        scalar => scalar.clone(),
    }
}

fn convert_to_value(lazy: LazyJson) -> Value {
    match lazy {
        LazyJson::Raw(text) => serde_json::from_str(text).expect("raw text is valid JSON"),
        LazyJson::Members(members) => {
            members.into_iter().map(|(key, member)| (key, convert_to_value(member))).collect()
        }
    }
}

/// Converts floats such as `1.0` to integers, which the projection does for partly selected values.
fn normalize_numbers(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(normalize_numbers).collect(),
        Value::Object(members) => {
            members.into_iter().map(|(key, member)| (key, normalize_numbers(member))).collect()
        }
        float if float.is_f64() => {
            float.as_f64().and_then(json::to_exact_integer).map_or(float, Value::from)
        }
        scalar => scalar,
    }
}
