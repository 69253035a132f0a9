//! Operands with a numeric value: numbers, quantities and durations.

use std::cmp::Ordering;

use jmespath::Variable;

use crate::units::{NANO, Quantity, duration};

/// The syntax of an amount, which determines the amounts that it can be compared with.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Notation {
    /// A JSON number.
    Number,
    /// A string without a unit, such as `"1.10"`.
    NumericText,
    /// Such as `1Gi`.
    Quantity,
    /// Such as `1h`.
    Duration,
    /// Such as `500m`, which is thousandths or minutes.
    QuantityOrDuration,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Dimension {
    Quantity,
    /// An amount without a unit counts seconds.
    Duration,
}

/// A numeric value. Equal values have equal representations, so a magnitude can be hashed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Magnitude {
    /// Billionths, which is the precision of a Kubernetes quantity.
    Nanos(i128),
    /// The bits of an `f64` that is too large for `Nanos`.
    FloatBits(u64),
}

#[derive(Clone, Copy)]
pub struct Amount {
    pub notation: Notation,
    quantity: Option<Magnitude>,
    duration: Option<Magnitude>,
}

impl Notation {
    pub const ALL: [Self; 5] =
        [Self::Number, Self::NumericText, Self::Quantity, Self::Duration, Self::QuantityOrDuration];

    /// The dimension in which amounts of these notations are compared. `500m` is a duration only
    /// when compared with an amount that cannot be a quantity.
    pub fn select_dimension(notations: &[Self]) -> Dimension {
        if notations.contains(&Self::Duration) { Dimension::Duration } else { Dimension::Quantity }
    }

    /// The dimension in which two amounts are tested for equality. There is none for two strings
    /// without a unit, because those are often versions or identifiers: `"1.10"` is not `"1.1"`.
    pub fn select_equality_dimension(self, other: Self) -> Option<Dimension> {
        let notations = [self, other];
        (notations != [Self::NumericText; 2]).then(|| Self::select_dimension(&notations))
    }
}

impl Amount {
    pub fn parse(operand: &Variable) -> Option<Self> {
        match operand {
            Variable::Number(number) => {
                let magnitude = match number.as_i128() {
                    Some(integer) => Magnitude::Nanos(integer.checked_mul(NANO)?),
                    None => Magnitude::parse_quantity(&number.to_string())?,
                };
                Some(Self::from_unitless(Notation::Number, magnitude))
            }
            Variable::String(text) => Self::parse_text(text),
            _ => None,
        }
    }

    pub fn parse_text(text: &str) -> Option<Self> {
        if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
            return None;
        }
        let quantity = Magnitude::parse_quantity(text);
        if text.ends_with(|last: char| last.is_ascii_digit() || last == '.') {
            return Some(Self::from_unitless(Notation::NumericText, quantity?));
        }
        let duration = duration::parse(text).map(|nanos| Magnitude::Nanos(nanos.into()));
        let notation = match (quantity, duration) {
            (Some(_), Some(_)) => Notation::QuantityOrDuration,
            (Some(_), None) => Notation::Quantity,
            (None, Some(_)) => Notation::Duration,
            (None, None) => return None,
        };
        Some(Self { notation, quantity, duration })
    }

    fn from_unitless(notation: Notation, magnitude: Magnitude) -> Self {
        Self { notation, quantity: Some(magnitude), duration: Some(magnitude) }
    }

    pub fn get_magnitude(self, dimension: Dimension) -> Option<Magnitude> {
        match dimension {
            Dimension::Quantity => self.quantity,
            Dimension::Duration => self.duration,
        }
    }

    /// `None` if either amount has no value in `dimension`.
    pub fn compare_in(self, other: Self, dimension: Dimension) -> Option<Ordering> {
        match (self.get_magnitude(dimension)?, other.get_magnitude(dimension)?) {
            (Magnitude::Nanos(left), Magnitude::Nanos(right)) => Some(left.cmp(&right)),
            (left, right) => left.to_f64().partial_cmp(&right.to_f64()),
        }
    }
}

impl Magnitude {
    fn parse_quantity(text: &str) -> Option<Self> {
        if let Some(quantity) = Quantity::parse(text) {
            return Some(Self::Nanos(quantity.nanos));
        }
        // The value is out of range, or has more digits than an `i128` holds.
        let value = Quantity::parse_approximate(text).filter(|value| !value.is_nan())?;
        Some(match Quantity::parse(&format!("{value:e}")) {
            Some(quantity) => Self::Nanos(quantity.nanos),
            // Kubernetes rounds away from zero.
            None if value.abs() < 1.0 => Self::Nanos(value.signum() as i128),
            None => Self::FloatBits(value.to_bits()),
        })
    }

    fn to_f64(self) -> f64 {
        match self {
            Self::Nanos(nanos) => nanos as f64 / NANO as f64,
            Self::FloatBits(bits) => f64::from_bits(bits),
        }
    }
}
