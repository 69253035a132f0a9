//! Quantities such as `500m` and `1.5Gi`.

use std::fmt;

use super::{NANO, parse_decimal, split_sign};

const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

#[derive(Clone, Copy)]
pub struct Quantity {
    pub nanos: i128,
    /// Whether the quantity is formatted with binary suffixes, such as `Mi`.
    pub binary: bool,
}

impl Quantity {
    pub fn parse(text: &str) -> Option<Self> {
        let (sign, text) = split_sign(text);
        let (digits, scale, suffix) = parse_decimal(text)?;
        let position =
            |suffixes: &[&str]| suffixes.iter().position(|candidate| *candidate == suffix);
        let (binary_exponent, decimal_exponent) =
            match (position(&DECIMAL_SUFFIXES), position(&BINARY_SUFFIXES)) {
                (Some(thousands), _) => (0, 3 * thousands as i64),
                (_, Some(step)) => (10 * step, 9),
                _ => (0, 9 + i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?)),
            };
        let scaled = digits.checked_mul(1 << binary_exponent)?;
        let decimal_exponent = decimal_exponent - i64::from(scale);
        let factor = 10i128.checked_pow(decimal_exponent.unsigned_abs().try_into().ok()?)?;
        // Kubernetes rounds away from zero too.
        let nanos = match decimal_exponent < 0 {
            true => scaled.checked_add(factor - 1)? / factor,
            false => scaled.checked_mul(factor)?,
        };
        Some(Self { nanos: sign * nanos, binary: binary_exponent > 0 })
    }

    /// Also reads an amount that is too large for [`Self::parse`], as the API server does.
    pub fn parse_approximate(text: &str) -> Option<f64> {
        let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
        let number: f64 = number.parse().ok()?;
        Some(number * (Self::parse(&format!("1{suffix}"))?.nanos as f64 / NANO as f64))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut amount, base, suffixes) = match self.nanos {
            0 => return formatter.write_str("0"),
            nanos if self.binary && nanos % NANO == 0 => (nanos / NANO, 1024, &BINARY_SUFFIXES[..]),
            nanos => (nanos, 1000, &DECIMAL_SUFFIXES[..]),
        };
        let mut step = 0;
        while amount % base == 0 && step + 1 < suffixes.len() {
            amount /= base;
            step += 1;
        }
        write!(formatter, "{amount}{}", suffixes[step])
    }
}
