//! Durations such as `1h30m`, in nanoseconds.

use super::{parse_decimal, split_sign};

const SECOND: u64 = 1_000_000_000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;

pub fn parse(text: &str) -> Option<i64> {
    let (sign, mut text) = split_sign(text);
    if text == "0" {
        return Some(0);
    }
    let mut total = 0i128;
    loop {
        let (digits, scale, rest) = parse_decimal(text)?;
        let end = rest
            .find(|character: char| character.is_ascii_digit() || character == '.')
            .unwrap_or(rest.len());
        let (unit, rest) = rest.split_at(end);
        let unit = match unit {
            "ns" => 1,
            "us" | "µs" => 1_000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => MINUTE,
            "h" => HOUR,
            _ => return None,
        };
        total = total.checked_add(digits.checked_mul(unit.into())? / 10i128.checked_pow(scale)?)?;
        if rest.is_empty() {
            return (sign * total).try_into().ok();
        }
        text = rest;
    }
}

pub fn format(nanos: i64) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    let nanos = nanos.unsigned_abs();
    let seconds = || format_decimal(nanos % MINUTE, 9);
    match nanos {
        0 => "0s".to_owned(),
        1..1_000 => format!("{sign}{nanos}ns"),
        1_000..1_000_000 => format!("{sign}{}µs", format_decimal(nanos, 3)),
        1_000_000..SECOND => format!("{sign}{}ms", format_decimal(nanos, 6)),
        SECOND..MINUTE => format!("{sign}{}s", seconds()),
        MINUTE..HOUR => format!("{sign}{}m{}s", nanos / MINUTE, seconds()),
        HOUR.. => format!("{sign}{}h{}m{}s", nanos / HOUR, nanos % HOUR / MINUTE, seconds()),
    }
}

/// Formats `amount` with a decimal point before its last `scale` digits.
fn format_decimal(amount: u64, scale: usize) -> String {
    let unit = 10u64.pow(scale as u32);
    let full = format!("{}.{:0scale$}", amount / unit, amount % unit);
    full.trim_end_matches('0').trim_end_matches('.').to_owned()
}
