//! Arithmetic on numbers, quantities and durations.

use std::{
    mem::discriminant,
    ops::{Add, Rem, Sub},
};

use jmespath::Variable;

use self::Amount::{Number, WithUnit};
use super::{Arguments, Definition, FunctionError, FunctionResult};
use crate::{
    json::{self, Json},
    units::{NANO, Quantity, duration},
};

pub const DEFINITIONS: &[Definition] = &[
    ("add", 2, |arguments| apply_binary(arguments, add)),
    ("avg", 1, average),
    ("divide", 2, |arguments| apply_binary(arguments, divide)),
    ("modulo", 2, |arguments| apply_binary(arguments, modulo)),
    ("multiply", 2, |arguments| apply_binary(arguments, multiply)),
    ("round", 2, |arguments| {
        let decimal_places = u8::try_from(arguments.get_integer(1)?)
            .map_err(|_| FunctionError::ArgumentValue(1, "from 0 to 255"))?;
        let shift = 10f64.powi(decimal_places.into());
        Ok(json::number((arguments.get_number(0)? * shift).round() / shift)?)
    }),
    ("subtract", 2, |arguments| apply_binary(arguments, subtract)),
    ("sum", 1, sum),
    ("to_number", 1, |arguments| {
        Ok(match &*arguments.0[0] {
            Variable::Number(_) => arguments.0[0].clone(),
            Variable::String(text) => {
                text.parse::<serde_json::Number>().map_or_else(|_| json::null(), json::integer)
            }
            _ => json::null(),
        })
    }),
];

#[derive(Clone, Copy)]
enum Amount {
    Number(f64),
    /// Billionths of a unit.
    WithUnit(Unit, i128),
}

#[derive(Clone, Copy)]
enum Unit {
    Quantity { binary: bool },
    Second,
}

type AmountResult = Result<Amount, FunctionError>;

impl Amount {
    /// `5m` is a quantity, unless the other operand can only be a duration.
    fn parse(value: &Variable, prefer_duration: bool) -> AmountResult {
        let Variable::String(text) = value else {
            return value.as_number().map(Number).ok_or(FunctionError::NotAnAmount);
        };
        let duration = duration::parse(text).map(|nanos| WithUnit(Unit::Second, nanos.into()));
        let quantity = Quantity::parse(text)
            .map(|Quantity { nanos, binary }| WithUnit(Unit::Quantity { binary }, nanos));
        let amount = if prefer_duration { duration.or(quantity) } else { quantity.or(duration) };
        amount.ok_or(FunctionError::NotAnAmount)
    }

    fn parse_all(values: &[Json]) -> Result<Vec<Self>, FunctionError> {
        let is_duration =
            |value: &Json| matches!(Self::parse(value, false), Ok(WithUnit(Unit::Second, _)));
        let prefer_duration = values.iter().any(is_duration);
        values.iter().map(|value| Self::parse(value, prefer_duration)).collect()
    }

    /// `None` is the result of a checked operation that failed.
    fn from_nanos(unit: Unit, nanos: Option<i128>) -> AmountResult {
        nanos.map(|nanos| WithUnit(unit, nanos)).ok_or(FunctionError::OutOfRange)
    }

    fn into_json(self) -> FunctionResult {
        Ok(match self {
            Number(number) => json::number(number)?,
            WithUnit(Unit::Quantity { binary }, nanos) => {
                json::string(Quantity { nanos, binary }.to_string())
            }
            WithUnit(Unit::Second, nanos) => {
                let nanos = nanos.try_into().map_err(|_| FunctionError::OutOfRange)?;
                json::string(duration::format(nanos))
            }
        })
    }
}

fn apply_binary(
    arguments: Arguments,
    operation: fn(Amount, Amount) -> AmountResult,
) -> FunctionResult {
    let amounts = Amount::parse_all(arguments.0)?;
    operation(amounts[0], amounts[1])?.into_json()
}

/// Applies an operation to two amounts of one unit.
fn combine_same_unit(
    operands: (Amount, Amount),
    numbers: fn(f64, f64) -> f64,
    nanos: fn(i128, i128) -> Option<i128>,
) -> AmountResult {
    match operands {
        (Number(left), Number(right)) => Ok(Number(numbers(left, right))),
        (WithUnit(unit, left), WithUnit(right_unit, right)) if is_same_unit(unit, right_unit) => {
            Amount::from_nanos(if left == 0 { right_unit } else { unit }, nanos(left, right))
        }
        _ => Err(FunctionError::UnitMismatch),
    }
}

fn is_same_unit(left: Unit, right: Unit) -> bool {
    discriminant(&left) == discriminant(&right)
}

/// Converts `factor` to billionths.
fn to_nanos(factor: f64) -> Option<i128> {
    Some(Quantity::parse(&factor.to_string())?.nanos)
}

fn add(left: Amount, right: Amount) -> AmountResult {
    combine_same_unit((left, right), f64::add, i128::checked_add)
}

fn subtract(left: Amount, right: Amount) -> AmountResult {
    combine_same_unit((left, right), f64::sub, i128::checked_sub)
}

fn modulo(left: Amount, right: Amount) -> AmountResult {
    combine_same_unit((left, right), f64::rem, i128::checked_rem)
}

fn multiply(left: Amount, right: Amount) -> AmountResult {
    match (left, right) {
        (Number(left), Number(right)) => Ok(Number(left * right)),
        (WithUnit(unit, nanos), Number(factor)) | (Number(factor), WithUnit(unit, nanos)) => {
            let product = to_nanos(factor).and_then(|factor| nanos.checked_mul(factor));
            Amount::from_nanos(unit, product.map(|product| product / NANO))
        }
        _ => Err(FunctionError::UnitMismatch),
    }
}

fn divide(left: Amount, right: Amount) -> AmountResult {
    match (left, right) {
        (Number(left), Number(right)) => Ok(Number(left / right)),
        (WithUnit(unit, nanos), Number(divisor)) => {
            let scaled = nanos.checked_mul(NANO);
            Amount::from_nanos(
                unit,
                scaled.and_then(|scaled| scaled.checked_div(to_nanos(divisor)?)),
            )
        }
        (WithUnit(unit, left), WithUnit(right_unit, right)) if is_same_unit(unit, right_unit) => {
            Ok(Number(left as f64 / right as f64))
        }
        _ => Err(FunctionError::UnitMismatch),
    }
}

fn sum(arguments: Arguments) -> FunctionResult {
    let mut amounts = Amount::parse_all(arguments.get_array(0)?)?.into_iter();
    let first = amounts.next().unwrap_or(Number(0.0));
    amounts.try_fold(first, add)?.into_json()
}

fn average(arguments: Arguments) -> FunctionResult {
    let values = arguments.get_array(0)?;
    match values.iter().map(|value| value.as_number()).sum::<Option<f64>>() {
        None => Err(arguments.build_type_error(0, "array[number]")),
        Some(_) if values.is_empty() => Ok(json::null()),
        Some(sum) => Ok(json::number(sum / values.len() as f64)?),
    }
}
