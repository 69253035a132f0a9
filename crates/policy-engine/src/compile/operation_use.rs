//! The abstract value that tracks comparisons of `request.operation` with `DELETE`.

use jmespath::Variable;

use super::lexer::PLACEHOLDER;
use crate::request::REQUEST_FIELDS;

/// How a value depends on `request.operation` and on the literal `DELETE`.
#[derive(Clone, Copy, Default)]
pub struct OperationUse {
    has_request: bool,
    has_operation: bool,
    has_delete_literal: bool,
    /// Whether the value depends on a comparison of the operation with `DELETE`.
    pub tests_delete: bool,
}

impl FromIterator<Self> for OperationUse {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        parts.into_iter().fold(Self::default(), Self::merge)
    }
}

impl OperationUse {
    /// The use of the variable `request`.
    pub fn from_request() -> Self {
        Self { has_request: true, ..Self::default() }
    }

    pub fn from_text(text: &str) -> Self {
        let mut words = text.split(|character: char| !character.is_ascii_alphabetic());
        // A regular expression can have an escape such as `\b` directly before the word.
        let has_delete_literal = text.contains("DELETE") || words.any(|word| word == "delete");
        Self { has_delete_literal, ..Self::default() }
    }

    pub fn from_literal(literal: &Variable) -> Self {
        match literal {
            Variable::String(text) => Self::from_text(text),
            Variable::Array(items) => items.iter().map(|item| Self::from_literal(item)).collect(),
            Variable::Object(members) => members
                .iter()
                .map(|(key, value)| Self::from_text(key).merge(Self::from_literal(value)))
                .collect(),
            _ => Self::default(),
        }
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            has_request: self.has_request | other.has_request,
            has_operation: self.has_operation | other.has_operation,
            has_delete_literal: self.has_delete_literal | other.has_delete_literal,
            tests_delete: self.tests_delete | other.tests_delete,
        }
    }

    /// The result of a comparison, where `self` is the merged use of its operands.
    pub fn into_comparison(self) -> Self {
        let tests_delete = self.tests_delete || self.has_operation && self.has_delete_literal;
        Self { tests_delete, ..Self::default() }
    }

    /// A member whose name is computed at run time can be the request's `operation`.
    pub fn select_any_member(self) -> Self {
        Self { has_operation: self.has_operation | self.has_request, ..self }
    }

    pub fn select_member(self, name: &str) -> Self {
        if name == "operation" || name.contains(PLACEHOLDER) {
            return self.select_any_member();
        }
        let leaves_request = REQUEST_FIELDS.split(' ').any(|field| field == name);
        Self { has_request: self.has_request && !leaves_request, ..self }
    }
}
