//! Numbers with units, as Kubernetes and Go write them.

pub mod duration;
mod quantity;

pub use quantity::Quantity;

/// The scale of quantities and durations, which are both stored in billionths.
pub const NANO: i128 = 1_000_000_000;

/// Reads the unsigned decimal that `text` starts with: its digits as an integer, how many of them
/// follow the point, and the rest of the text.
fn parse_decimal(text: &str) -> Option<(i128, u32, &str)> {
    let end = text
        .find(|character: char| !character.is_ascii_digit() && character != '.')
        .unwrap_or(text.len());
    let (number, rest) = text.split_at(end);
    let (integer_part, fraction) = number.split_once('.').unwrap_or((number, ""));
    if integer_part.is_empty() && fraction.is_empty() {
        return None;
    }
    let digits = integer_part.chars().chain(fraction.chars()).try_fold(0i128, |sum, digit| {
        sum.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())
    })?;
    Some((digits, fraction.len().try_into().ok()?, rest))
}

fn split_sign(text: &str) -> (i128, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn formats_quantity_in_shortest_form() {
        let cases = [
            ("1024Mi", "1Gi"),
            ("1.5Gi", "1536Mi"),
            ("0.5", "500m"),
            ("2e3", "2k"),
            ("-1500m", "-1500m"),
            ("0.1n", "1n"),
            ("1E", "1E"),
            ("0Gi", "0"),
        ];
        for (input, formatted) in cases {
            assert_eq!(Quantity::parse(input).unwrap().to_string(), formatted);
        }
        for invalid in ["", "Gi", "1gi", "1.2.3", "1 Gi", "1e999999999", "1h"] {
            assert!(Quantity::parse(invalid).is_none(), "{invalid}");
        }
    }

    #[test]
    fn formats_duration_in_go_syntax() {
        let cases = [("90m", "1h30m0s"), ("1.5s", "1.5s"), ("-1500us", "-1.5ms"), ("0", "0s")];
        for (input, formatted) in cases {
            assert_eq!(duration::format(duration::parse(input).unwrap()), formatted);
        }
        for invalid in ["", "5", "1d", "h", "1h 2m", "9999999h"] {
            assert!(duration::parse(invalid).is_none(), "{invalid}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn formatting_and_parsing_round_trip(nanos: i64, binary: bool) {
            prop_assert_eq!(duration::parse(&duration::format(nanos)), Some(nanos));
            let formatted = Quantity { nanos: nanos.into(), binary }.to_string();
            prop_assert_eq!(Quantity::parse(&formatted).map(|quantity| quantity.nanos), Some(nanos.into()));
        }

        #[test]
        fn parsing_never_overflows(text in "[-+]?[0-9]{0,45}\\.?[0-9]{0,45}(Ei|E|n|h|e-?[0-9]{1,11})?") {
            duration::parse(&text);
            Quantity::parse(&text);
        }
    }
}
