//! Validation errors that collect their field path as they propagate.

use std::error::Error;

use palisade_api::InvalidField;

pub type Result<T, E = FieldError> = std::result::Result<T, E>;

/// An invalid field, with its path relative to the value being compiled. The path is empty for
/// that value itself.
pub struct FieldError {
    pub path: String,
    pub message: String,
}

impl<E: Error> From<E> for FieldError {
    fn from(error: E) -> Self {
        Self { path: String::new(), message: error.to_string() }
    }
}

impl From<FieldError> for InvalidField {
    fn from(error: FieldError) -> Self {
        Self::new(error.path, error.message)
    }
}

pub trait InField<T> {
    /// Prepends `parent` to the path of the error.
    fn in_field(self, parent: &str) -> Result<T>;
}

impl<T, E: Into<FieldError>> InField<T> for Result<T, E> {
    fn in_field(self, parent: &str) -> Result<T> {
        self.map_err(|error| {
            let FieldError { path, message } = error.into();
            let separator = if path.is_empty() || path.starts_with('[') { "" } else { "." };
            FieldError { path: format!("{parent}{separator}{path}"), message }
        })
    }
}

/// Rejects the value being compiled.
pub fn reject<T>(message: impl Into<String>) -> Result<T> {
    Err(FieldError { path: String::new(), message: message.into() })
}

/// Rejects the value being compiled unless `is_valid`.
pub fn ensure(is_valid: bool, message: impl Into<String>) -> Result<()> {
    if is_valid { Ok(()) } else { reject(message) }
}

/// Yields each item with its path, `field[index]`.
pub fn iter_with_paths<'a, T>(
    items: &'a [T],
    field: &str,
) -> impl Iterator<Item = (&'a T, String)> {
    items.iter().enumerate().map(move |(index, item)| (item, format!("{field}[{index}]")))
}

/// Compiles each item of the list `field`, and adds the item's path to an error.
pub fn compile_each<T, U>(
    items: &[T],
    field: &str,
    mut compile: impl FnMut(&T) -> Result<U>,
) -> Result<Vec<U>> {
    iter_with_paths(items, field).map(|(item, path)| compile(item).in_field(&path)).collect()
}
