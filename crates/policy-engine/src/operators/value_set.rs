//! A condition's `value` as a set, indexed so that a lookup does not depend on its size.
//!
//! A key is in the set if it equals an element, as [`super::compare::test_equality`] defines it, or
//! matches a trusted pattern or range. Wildcards from the request are plain characters here.

use std::{borrow::Cow, collections::HashSet};

use foldhash::fast::RandomState;
use jmespath::Variable;

use super::{
    amount::{Amount, Dimension, Magnitude, Notation},
    compare::OperandType,
    element::{Element, Source},
    range::Range,
};
use crate::{
    json::{self, Json},
    pattern::{Pattern, PatternTooLongError},
};

#[derive(Default)]
pub struct ValueSet {
    /// The text of each string, number and boolean.
    scalars: HashSet<String, RandomState>,
    /// The normalized JSON of each list, object and null.
    structures: HashSet<String, RandomState>,
    amounts: HashSet<(Notation, Dimension, Magnitude), RandomState>,
    patterns: Vec<Pattern>,
    range: Option<Range>,
    /// The distinct types of the elements.
    types: Vec<OperandType>,
    elements: Vec<Element>,
    has_request_wildcard: bool,
    /// Whether some pattern has a `?`.
    has_any_character: bool,
}

impl ValueSet {
    pub fn new(elements: Vec<Element>, range: Option<Range>) -> Result<Self, PatternTooLongError> {
        let mut set = Self { range, ..Self::default() };
        elements.iter().try_for_each(|element| set.insert(element))?;
        Ok(Self { elements, ..set })
    }

    pub fn elements(&self) -> &[Element] {
        &self.elements
    }

    pub fn range(&self) -> Option<&Range> {
        self.range.as_ref()
    }

    pub fn has_request_wildcard(&self) -> bool {
        self.has_request_wildcard
    }

    /// `None` if `key` cannot be compared with any element.
    pub fn contains(&self, key: &Variable) -> Option<bool> {
        let is_element = match get_scalar_text(key) {
            Some(text) => {
                self.scalars.contains(&*text)
                    || self.patterns.iter().any(|pattern| pattern.matches(&text))
                    || self.contains_amount(key)
            }
            None => !self.structures.is_empty() && self.structures.contains(&serialize(key)),
        };
        if is_element {
            return Some(true);
        }
        let key_type = OperandType::from_operand(key);
        match &self.range {
            Some(range) if key_type != OperandType::Absent => range.contains(key),
            _ => {
                let is_comparable = self.types.is_empty()
                    || self.types.iter().any(|other| key_type.is_comparable_with(*other));
                is_comparable.then_some(false)
            }
        }
    }

    /// Whether a key with a wildcard can be in the set as literal text, yet match values outside
    /// the set as a pattern.
    pub fn can_be_exceeded(&self) -> bool {
        self.range.is_some() || self.has_any_character
    }

    /// Whether `key` is still in the set when each of its `*` stands for several characters. The
    /// pattern `a?` matches the text `a*`, but not every text that `a*` matches.
    pub fn covers_pattern(&self, key: &str) -> bool {
        let expanded = key.replace('*', "**");
        self.scalars.contains(key)
            || self.patterns.iter().any(|pattern| {
                pattern.matches(key) && (!pattern.has_any_character() || pattern.matches(&expanded))
            })
    }

    fn contains_amount(&self, key: &Variable) -> bool {
        if self.amounts.is_empty() {
            return false;
        }
        let Some(amount) = Amount::parse(key) else { return false };
        let mut entries = Notation::ALL.into_iter().filter_map(|notation| {
            let dimension = amount.notation.select_equality_dimension(notation)?;
            Some((notation, dimension, amount.get_magnitude(dimension)?))
        });
        entries.any(|entry| self.amounts.contains(&entry))
    }

    fn insert(&mut self, element: &Element) -> Result<(), PatternTooLongError> {
        let Element { value, source } = element;
        self.has_request_wildcard |= element.has_request_wildcard();
        let value_type = OperandType::from_operand(value);
        if !self.types.contains(&value_type) {
            self.types.push(value_type);
        }
        let Some(text) = get_scalar_text(value) else {
            self.structures.insert(serialize(value));
            return Ok(());
        };
        let pattern = match source {
            Source::Trusted => Pattern::new(&text)?,
            Source::Request => Pattern::Exact(text.into_owned()),
            Source::Mixed(segments) => {
                let segments = segments.iter().map(|(text, is_request)| (text, !is_request));
                Pattern::from_segments(&segments.collect::<Vec<_>>())?
            }
        };
        match pattern {
            Pattern::Exact(text) => drop(self.scalars.insert(text)),
            wildcard => {
                self.has_any_character |= wildcard.has_any_character();
                self.patterns.push(wildcard);
            }
        }
        if let Some(amount) = Amount::parse(value) {
            let entries = [Dimension::Quantity, Dimension::Duration].map(|dimension| {
                Some((amount.notation, dimension, amount.get_magnitude(dimension)?))
            });
            self.amounts.extend(entries.into_iter().flatten());
        }
        Ok(())
    }
}

/// The text that a pattern is matched against. A list, an object and null have none.
pub fn get_scalar_text(value: &Variable) -> Option<Cow<'_, str>> {
    match value {
        Variable::String(text) => Some(text.into()),
        Variable::Bool(boolean) => Some(if *boolean { "true" } else { "false" }.into()),
        Variable::Number(number) => Some(number.to_string().into()),
        _ => None,
    }
}

/// JSON in which `1.0` is written as `1`.
fn serialize(value: &Variable) -> String {
    normalize_numbers(value).to_string()
}

fn normalize_numbers(value: &Variable) -> Json {
    match value {
        Variable::Array(items) => json::array(items.iter().map(|item| normalize_numbers(item))),
        Variable::Object(members) => {
            json::object(members.iter().map(|(key, member)| (key, normalize_numbers(member))))
        }
        other => match other.as_number().and_then(json::to_exact_integer) {
            Some(integer) => json::integer(integer),
            None => Json::new(other.clone()),
        },
    }
}
