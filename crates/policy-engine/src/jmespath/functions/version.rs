//! Semantic versions, and ranges such as `>=1.2.0 <2.0.0 || 3.x`.

use std::cmp::Ordering;

use semver::Version;

use super::{Arguments, Definition, FunctionError, FunctionResult};
use crate::json;

pub const DEFINITIONS: &[Definition] = &[("semver_compare", 2, compare)];

fn compare(arguments: Arguments) -> FunctionResult {
    // As in Kyverno, a tag such as `latest` is older than every release.
    let version = Version::parse(arguments.get_string(0)?.trim_start_matches('v'));
    let version = version.unwrap_or(Version::new(0, 0, 0));
    let mut alternatives = arguments.get_string(1)?.split("||");
    let is_match =
        alternatives.try_fold(false, |any, range| Some(any | is_in_range(&version, range)?));
    is_match.map(json::boolean).ok_or(FunctionError::ArgumentValue(1, "a range of versions"))
}

fn is_in_range(version: &Version, range: &str) -> Option<bool> {
    let mut rest = range.trim();
    let mut all = true;
    loop {
        let (operator, bound) =
            rest.split_at(rest.find(|character: char| character.is_ascii_digit())?);
        let (bound, remainder) = bound.split_once(' ').unwrap_or((bound, ""));
        let order = compare_to_bound(version, bound)?;
        all &= match operator.trim() {
            "" | "=" | "==" => order.is_eq(),
            "!" | "!=" => order.is_ne(),
            "<" => order.is_lt(),
            "<=" => order.is_le(),
            ">" => order.is_gt(),
            ">=" => order.is_ge(),
            _ => return None,
        };
        if remainder.is_empty() {
            return Some(all);
        }
        rest = remainder;
    }
}

/// An `x` in the bound equals every number.
fn compare_to_bound(version: &Version, bound: &str) -> Option<Ordering> {
    let Some(fixed) = bound.strip_suffix(".x") else {
        return Some(version.cmp_precedence(&Version::parse(bound).ok()?));
    };
    let numbers = fixed.trim_end_matches(".x").split('.').map(|number| number.parse().ok());
    let numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
    Some([version.major, version.minor].get(..numbers.len())?.cmp(&numbers))
}
