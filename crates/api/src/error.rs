//! Validation and parse errors that identify the invalid field.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::{Path, Segment};

/// A validation error in one field of a resource.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct InvalidField {
    /// The path from the resource's root, such as `spec.rulesByContainer.main`.
    pub field: String,
    /// The cause of the error, and the expected value.
    pub message: String,
    kind: ErrorKind,
}

/// The causes that callers distinguish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ErrorKind {
    MapInsteadOfString,
    Other,
}

impl InvalidField {
    /// Creates an error for the field at the path `field`.
    pub fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into(), kind: ErrorKind::Other }
    }

    /// Whether deserialization found a map in a field that takes a string.
    pub fn is_map_instead_of_string(&self) -> bool {
        self.kind == ErrorKind::MapInsteadOfString
    }
}

/// Deserializes a resource from JSON. An unknown field in its spec is an error.
pub fn from_json<T: DeserializeOwned>(json: &Value) -> Result<T, InvalidField> {
    serde_path_to_error::deserialize(json).map_err(|error| InvalidField {
        field: error.path().to_string(),
        message: error.inner().to_string(),
        kind: classify_error::<T>(json.clone(), error.path()),
    })
}

/// Like [`from_json`], but for a spec alone. Field paths in errors start with `spec`.
pub fn parse_spec<T: DeserializeOwned>(spec: &Value) -> Result<T, InvalidField> {
    from_json(spec).map_err(|error| InvalidField {
        field: format!("spec.{}", error.field).trim_end_matches('.').to_owned(),
        ..error
    })
}

/// Classifies the error at `path`. `serde_json` reports the expected type only as text, so a map is
/// replaced by a string to test whether the field accepts one.
fn classify_error<T: DeserializeOwned>(mut json: Value, path: &Path) -> ErrorKind {
    let value = path.iter().try_fold(&mut json, |parent, segment| match segment {
        Segment::Seq { index } => parent.get_mut(index),
        Segment::Map { key } | Segment::Enum { variant: key } => parent.get_mut(key),
        Segment::Unknown => None,
    });
    let Some(map @ Value::Object(_)) = value else { return ErrorKind::Other };
    *map = "".into();
    match serde_path_to_error::deserialize::<_, T>(&json) {
        Err(error) if error.path().to_string() == path.to_string() => ErrorKind::Other,
        _ => ErrorKind::MapInsteadOfString,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::gate::ContextEntry;

    #[test]
    fn only_a_map_in_a_string_field_has_that_kind() {
        let map = json!({"cert": null});
        for (entry, field, expected) in [
            (json!({"name": map}), "[0].name", true),
            (json!({"name": map, "variable": 1}), "[0].name", true),
            (json!({"name": ["a"]}), "[0].name", false),
            (json!({"name": "a", "unknown": map}), "[0].unknown", false),
            (json!({"name": "a", "configMap": {}}), "[0].configMap", false),
            (json!({"name": "a", "apiCall": {"data": map}}), "[0].apiCall.data", false),
        ] {
            let error = from_json::<Vec<ContextEntry>>(&json!([entry])).unwrap_err();
            assert_eq!((&*error.field, error.is_map_instead_of_string()), (field, expected));
        }
    }
}
