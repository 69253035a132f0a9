//! A condition's operator with its compiled key and value.

use std::cmp::Ordering;

use jmespath::Variable;

use super::template::Template;
use crate::{
    operators::{Membership, Range, Source, Split, ValueSet, split_items},
    pattern::PatternTooLongError,
};

/// Orders two operands, or gives `None` if they cannot be compared.
pub type Comparator = fn(&Variable, &Variable) -> Option<Ordering>;

#[derive(Clone, Copy)]
pub enum Operator {
    Equals { is_negated: bool },
    In(Membership),
    Order(Comparator, fn(Ordering) -> bool),
}

/// The reason that a condition's `value` is invalid for its operator.
#[derive(Debug, thiserror::Error)]
pub enum OperandError {
    #[error("the condition's value must be a list, not an object")]
    ObjectValue,
    #[error(transparent)]
    Pattern(#[from] PatternTooLongError),
}

pub struct Comparison {
    pub key: Template,
    pub operator: Operator,
    pub value: Template,
    /// Built at compile time if `value` is constant.
    pub constant_set: Option<ValueSet>,
}

impl Operator {
    /// How the key and the value are split into elements.
    pub fn get_splits(self) -> (Split, Split) {
        match self {
            Self::In(_) => (Split::List, Split::ListOrJsonText),
            Self::Equals { .. } | Self::Order(..) => (Split::None, Split::None),
        }
    }

    /// Parses the `value` of an `In` operator as a range. A value from the request is never a
    /// range.
    pub fn parse_range(
        self,
        value: &Variable,
        is_trusted: bool,
    ) -> Result<Option<Range>, OperandError> {
        match (self, value) {
            (Self::In(_), Variable::Object(_)) => Err(OperandError::ObjectValue),
            (Self::In(_), Variable::String(text)) if is_trusted => Ok(Range::parse(text)),
            _ => Ok(None),
        }
    }
}

impl Comparison {
    /// Returns an error if `value` is a constant that is invalid for `operator`.
    pub fn new(key: Template, operator: Operator, value: Template) -> Result<Self, OperandError> {
        let constant_set = match (&value, operator) {
            (Template::Constant(value), Operator::Equals { .. } | Operator::In(_)) => {
                let elements = split_items(value, operator.get_splits().1, Source::Trusted);
                Some(ValueSet::new(elements, operator.parse_range(value, true)?)?)
            }
            _ => None,
        };
        Ok(Self { key, operator, value, constant_set })
    }

    /// Whether the condition compares `request.operation` with DELETE.
    pub fn tests_delete(&self) -> bool {
        let operands = self.key.get_operation_use().merge(self.value.get_operation_use());
        operands.into_comparison().tests_delete
    }

    /// An operand that is its own expression's `||` default marks a missing field. Such an operand
    /// is unequal to a value of another type, and not an error.
    pub fn has_default(&self, key: &Variable, value: &Variable) -> bool {
        self.key.has_default(key) || self.value.has_default(value)
    }
}
