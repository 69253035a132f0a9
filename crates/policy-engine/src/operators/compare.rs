//! Equality and order of two operands. Each function returns the same result, or its reverse, when the
//! operands are swapped, and `None` if they cannot be compared.

use std::cmp::Ordering;

use jmespath::Variable;
use semver::Version;

use super::amount::{Amount, Dimension, Notation};

/// The classes of operands that determine whether two can be tested for equality.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OperandType {
    /// Null or the empty string, which is the usual default for a missing field of any type.
    Absent,
    Boolean,
    /// The string `true` or `false`.
    BooleanText,
    Number,
    Text,
    List,
    Object,
}

impl OperandType {
    pub fn from_operand(operand: &Variable) -> Self {
        match operand {
            Variable::Null | Variable::Expref(_) => Self::Absent,
            Variable::Bool(_) => Self::Boolean,
            Variable::Number(_) => Self::Number,
            Variable::Array(_) => Self::List,
            Variable::Object(_) => Self::Object,
            Variable::String(text) => match text.as_str() {
                "" => Self::Absent,
                "true" | "false" => Self::BooleanText,
                _ => Self::Text,
            },
        }
    }

    /// Any string can be compared with a number, because Kubernetes has fields that hold either,
    /// such as `targetPort` and `maxUnavailable`.
    pub fn is_comparable_with(self, other: Self) -> bool {
        use OperandType::{Absent, Boolean, BooleanText, Number, Text};
        match (self, other) {
            (Absent, _) | (_, Absent) => true,
            (Boolean, BooleanText) | (BooleanText, Boolean) => true,
            (Number | Text | BooleanText, Number | Text | BooleanText) => true,
            _ => self == other,
        }
    }
}

pub fn test_equality(left: &Variable, right: &Variable) -> Option<bool> {
    if !OperandType::from_operand(left).is_comparable_with(OperandType::from_operand(right)) {
        return None;
    }
    Some(match (left, right) {
        (Variable::Bool(boolean), Variable::String(text))
        | (Variable::String(text), Variable::Bool(boolean)) => text.parse() == Ok(*boolean),
        (Variable::String(left), Variable::String(right)) if left == right => true,
        (Variable::String(_) | Variable::Number(_), Variable::String(_) | Variable::Number(_)) => {
            compare_for_equality(left, right).is_some_and(Ordering::is_eq)
        }
        _ => left == right,
    })
}

fn compare_for_equality(left: &Variable, right: &Variable) -> Option<Ordering> {
    let (left, right) = (Amount::parse(left)?, Amount::parse(right)?);
    left.compare_in(right, left.notation.select_equality_dimension(right.notation)?)
}

/// Orders two numbers, quantities, durations or semantic versions.
pub fn compare_order(left: &Variable, right: &Variable) -> Option<Ordering> {
    match (Amount::parse(left), Amount::parse(right)) {
        (Some(left), Some(right)) => {
            left.compare_in(right, Notation::select_dimension(&[left.notation, right.notation]))
        }
        _ => Some(parse_version(left)?.cmp_precedence(&parse_version(right)?)),
    }
}

/// Orders two durations. An amount without a unit counts seconds.
pub fn compare_durations(left: &Variable, right: &Variable) -> Option<Ordering> {
    Amount::parse(left)?.compare_in(Amount::parse(right)?, Dimension::Duration)
}

fn parse_version(operand: &Variable) -> Option<Version> {
    let text = operand.as_string()?;
    Version::parse(text.strip_prefix('v').unwrap_or(text)).ok()
}

/// The operand's type, for an error message. The value can come from a reply or a Secret, so no part
/// of it is included.
pub fn describe_type(operand: &Variable) -> &'static str {
    match operand {
        Variable::Null | Variable::Expref(_) => "null",
        Variable::Bool(_) => "a boolean",
        Variable::Number(_) => "a number",
        Variable::Array(_) => "a list",
        Variable::Object(_) => "an object",
        Variable::String(text) if text.is_empty() => "an empty string",
        Variable::String(text) => match Amount::parse_text(text).map(|amount| amount.notation) {
            Some(Notation::Duration) => "a duration",
            Some(Notation::Quantity | Notation::QuantityOrDuration) => "a quantity",
            Some(Notation::Number | Notation::NumericText) => "a numeric string",
            None if parse_version(operand).is_some() => "a version",
            None => "a string",
        },
    }
}
