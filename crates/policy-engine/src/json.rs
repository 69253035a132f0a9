//! Constructors for the JSON values of expressions, and limits on their size and depth.

use std::{borrow::Cow, sync::Arc};

use jmespath::Variable;
use serde_json::Number;

/// A reference-counted JSON value, which is cheap to clone and implements the `serde` traits.
pub type Json = jmespath::Rcvar;

/// The maximum size of the values that one expression or template produces.
pub const MAX_BYTES: usize = 64 << 20;
/// The approximate size of a value, excluding its string data.
pub const NODE_BYTES: usize = 64;
/// Comparing, printing and dropping a value all recurse. Parsed JSON is at most 128 deep.
const MAX_DEPTH: usize = 160;

/// A computed value that JSON cannot represent, or that exceeds a limit.
#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    #[error("the result is not a number")]
    NotANumber,
    #[error("the result is over {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("the result is nested more than {MAX_DEPTH} deep")]
    TooDeep,
}

pub fn null() -> Json {
    Arc::new(Variable::Null)
}

pub fn boolean(value: bool) -> Json {
    Arc::new(Variable::Bool(value))
}

pub fn string(text: impl Into<String>) -> Json {
    Arc::new(Variable::String(text.into()))
}

pub fn integer(value: impl Into<Number>) -> Json {
    Arc::new(Variable::Number(value.into()))
}

/// Converts `value` to a JSON number. An integer has no fractional part, as URLs and services
/// expect.
pub fn number(value: f64) -> Result<Json, ValueError> {
    match to_exact_integer(value) {
        Some(exact) => Ok(integer(exact)),
        None => Number::from_f64(value).map(integer).ok_or(ValueError::NotANumber),
    }
}

/// Returns `value` as an integer if the conversion is exact.
pub fn to_exact_integer(value: f64) -> Option<i64> {
    (value.fract() == 0.0 && value.abs() <= (1u64 << f64::MANTISSA_DIGITS) as f64)
        .then_some(value as i64)
}

pub fn array(items: impl IntoIterator<Item = Json>) -> Json {
    Arc::new(Variable::Array(items.into_iter().collect()))
}

pub fn object<K: Into<String>>(members: impl IntoIterator<Item = (K, Json)>) -> Json {
    let mut map = std::collections::BTreeMap::new();
    map.extend(members.into_iter().map(|(key, value)| (key.into(), value)));
    Arc::new(Variable::Object(map))
}

/// The member at the end of `path`.
pub fn get<'a>(value: &'a Json, path: &[&str]) -> Option<&'a Json> {
    path.iter().try_fold(value, |value, key| value.as_object()?.get(*key))
}

/// Returns the items of a list, or any other value as a single item.
pub fn as_items(value: &Json) -> &[Json] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Returns a string without quotes, and any other value serialized as JSON.
pub fn to_text(value: &Variable) -> Cow<'_, str> {
    match value {
        Variable::String(text) => text.into(),
        other => other.to_string().into(),
    }
}

/// The remaining bytes of [`MAX_BYTES`]. A shared subtree counts once per reference, as it does
/// when serialized.
#[derive(Clone, Copy)]
pub struct Budget(usize);

impl Budget {
    pub const FULL: Self = Self(MAX_BYTES);

    pub fn consume_bytes(&mut self, bytes: usize) -> Result<(), ValueError> {
        self.0 = self.0.checked_sub(bytes).ok_or(ValueError::TooLarge)?;
        Ok(())
    }

    /// Consumes the size of `value`, which is nested `depth` levels inside another value.
    pub fn consume_value(&mut self, value: &Variable, depth: usize) -> Result<(), ValueError> {
        if depth > MAX_DEPTH {
            return Err(ValueError::TooDeep);
        }
        self.consume_bytes(NODE_BYTES)?;
        match value {
            Variable::String(text) => self.consume_bytes(text.len()),
            Variable::Array(items) => {
                items.iter().try_for_each(|item| self.consume_value(item, depth + 1))
            }
            Variable::Object(members) => members.iter().try_for_each(|(key, value)| {
                self.consume_bytes(key.len())?;
                self.consume_value(value, depth + 1)
            }),
            _ => Ok(()),
        }
    }
}
