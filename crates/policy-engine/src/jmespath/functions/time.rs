//! Functions of times, which are written as RFC 3339.

use k8s_openapi::jiff::{
    SignedDuration, Timestamp,
    fmt::{strtime::BrokenDownTime, temporal::Pieces},
    tz::Offset,
};

use super::{Arguments, Definition, FunctionError, FunctionResult};
use crate::{
    json::{boolean, string},
    units::duration,
};

pub const DEFINITIONS: &[Definition] = &[
    ("time_add", 2, |arguments| parse_time(arguments, 0)?.add_nanos(parse_duration(arguments, 1)?)),
    ("time_after", 2, |arguments| {
        Ok(boolean(parse_time(arguments, 0)?.timestamp > parse_time(arguments, 1)?.timestamp))
    }),
    ("time_before", 2, |arguments| {
        Ok(boolean(parse_time(arguments, 0)?.timestamp < parse_time(arguments, 1)?.timestamp))
    }),
    ("time_between", 3, |arguments| {
        let parse = |index| parse_time(arguments, index).map(|time| time.timestamp);
        let (timestamp, start, end) = (parse(0)?, parse(1)?, parse(2)?);
        Ok(boolean(start < timestamp && timestamp < end))
    }),
    ("time_diff", 2, |arguments| {
        format_difference(parse_time(arguments, 0)?.timestamp, parse_time(arguments, 1)?.timestamp)
    }),
    ("time_now", 0, |_| Time::from_utc(Timestamp::now()).into_json()),
    ("time_now_utc", 0, |_| Time::from_utc(Timestamp::now()).into_json()),
    ("time_parse", 2, |arguments| parse_with_layout(arguments, 1)?.into_json()),
    ("time_since", 3, |arguments| {
        let end = match arguments.get_string(2)? {
            "" => Timestamp::now(),
            _ => parse_with_layout(arguments, 2)?.timestamp,
        };
        format_difference(parse_with_layout(arguments, 1)?.timestamp, end)
    }),
    ("time_to_cron", 1, |arguments| {
        let Time { timestamp, offset } = parse_time(arguments, 0)?;
        Ok(string(offset.to_datetime(timestamp).strftime("%-M %-H %-d %-m %w").to_string()))
    }),
    ("time_truncate", 2, |arguments| {
        let (time, step) = (parse_time(arguments, 0)?, parse_duration(arguments, 1)?.max(1));
        time.add_nanos(-(time.timestamp.as_nanosecond().rem_euclid(step.into()) as i64))
    }),
    ("time_utc", 1, |arguments| Time::from_utc(parse_time(arguments, 0)?.timestamp).into_json()),
];

/// The parts of Go's reference time, longer ones first, and their `strptime` forms.
const LAYOUT: [(&str, &str); 22] = [
    ("January", "%B"),
    ("Monday", "%A"),
    ("-07:00", "%:z"),
    ("Z07:00", "%:z"),
    ("-0700", "%z"),
    ("Z0700", "%z"),
    ("2006", "%Y"),
    ("Jan", "%b"),
    ("Mon", "%a"),
    ("MST", "%Q"),
    ("01", "%m"),
    ("02", "%d"),
    ("_2", "%e"),
    ("03", "%I"),
    ("04", "%M"),
    ("05", "%S%.f"),
    ("06", "%y"),
    ("15", "%H"),
    ("PM", "%p"),
    ("1", "%m"),
    ("2", "%d"),
    ("%", "%%"),
];

#[derive(Clone, Copy)]
struct Time {
    timestamp: Timestamp,
    offset: Offset,
}

impl Time {
    fn from_utc(timestamp: Timestamp) -> Self {
        Self { timestamp, offset: Offset::UTC }
    }

    fn add_nanos(self, nanos: i64) -> FunctionResult {
        let timestamp = self.timestamp.checked_add(SignedDuration::from_nanos(nanos));
        Self { timestamp: timestamp.map_err(|_| FunctionError::TimeOutOfRange)?, ..self }
            .into_json()
    }

    fn into_json(self) -> FunctionResult {
        Ok(string(match self.offset.is_zero() {
            true => format!("{:.0}", self.timestamp),
            false => format!("{:.0}", self.timestamp.display_with_offset(self.offset)),
        }))
    }
}

fn parse_time(arguments: Arguments, index: usize) -> Result<Time, FunctionError> {
    let text = arguments.get_string(index)?;
    let parsed = || {
        let offset = Pieces::parse(text).ok()?.to_numeric_offset()?;
        Some(Time { timestamp: text.parse().ok()?, offset })
    };
    parsed().ok_or(FunctionError::ArgumentValue(index, "a time such as 2026-01-02T15:04:05Z"))
}

fn parse_duration(arguments: Arguments, index: usize) -> Result<i64, FunctionError> {
    let nanos = duration::parse(arguments.get_string(index)?);
    nanos.ok_or(FunctionError::ArgumentValue(index, "a duration such as 1h30m"))
}

fn format_difference(start: Timestamp, end: Timestamp) -> FunctionResult {
    let nanos = end.as_nanosecond() - start.as_nanosecond();
    Ok(string(duration::format(nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64)))
}

/// Reads a time in the layout that the first argument gives: Go's, or a number for Unix seconds.
fn parse_with_layout(arguments: Arguments, index: usize) -> Result<Time, FunctionError> {
    let (layout, text) = (arguments.get_string(0)?, arguments.get_string(index)?);
    let parsed = match layout {
        "" | "2006-01-02T15:04:05Z07:00" => return parse_time(arguments, index),
        _ if layout.parse::<i64>().is_ok() && !layout.starts_with("2006") => {
            let seconds = text.parse().ok();
            seconds.and_then(|seconds| Timestamp::from_second(seconds).ok()).map(Time::from_utc)
        }
        _ => parse_go_layout(layout, text),
    };
    parsed.ok_or(FunctionError::ArgumentValue(index, "a time in the given layout"))
}

fn parse_go_layout(mut layout: &str, text: &str) -> Option<Time> {
    let text = match text.strip_suffix('Z').filter(|_| layout.contains("Z07")) {
        Some(local) => local.to_owned() + if layout.contains("Z07:") { "+00:00" } else { "+0000" },
        None => text.to_owned(),
    };
    let mut format = String::new();
    while let Some(character) = layout.chars().next() {
        let literal = &layout[..character.len_utf8()];
        let part = LAYOUT.iter().find(|(part, _)| layout.starts_with(part));
        let (part, directive) = part.copied().unwrap_or((literal, literal));
        format += directive;
        layout = &layout[part.len()..];
        // The seconds directive also parses a fraction of any length.
        if part == "05" && (layout.starts_with(".0") || layout.starts_with(".9")) {
            layout = layout[1..].trim_start_matches(['0', '9']);
        }
    }
    let parts = BrokenDownTime::parse(format, text).ok()?;
    let offset = parts.offset().unwrap_or(Offset::UTC);
    Some(Time { timestamp: offset.to_timestamp(parts.to_datetime().ok()?).ok()?, offset })
}
