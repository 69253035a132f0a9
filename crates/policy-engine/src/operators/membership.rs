//! Tests whether keys are in a set, for `Equals` and the `In` operators.

use jmespath::Variable;

use super::{
    element::Element,
    glob::{self, StepBudget},
    value_set::ValueSet,
    wildcard::{PatternTree, Side, generate_samples},
};
use crate::Json;

/// A test that any or all of the keys are in a set or, if negated, outside the set.
#[derive(Clone, Copy)]
pub struct Membership {
    pub requires_all: bool,
    pub is_negated: bool,
}

impl Membership {
    /// Reads the request's wildcards as text. The error is the first key that cannot be compared, if
    /// no other key determines the result.
    pub fn test_as_text(
        self,
        keys: &[Json],
        is_member: impl Fn(&Variable) -> Option<bool>,
    ) -> Result<bool, &Json> {
        let mut result = Ok(self.requires_all);
        for key in keys {
            match is_member(key).map(|is_member| is_member != self.is_negated) {
                Some(is_true) if is_true != self.requires_all => return Ok(is_true),
                Some(_) => {}
                None => result = result.and(Err(key)),
            }
        }
        result
    }

    /// Whether the test is true under either interpretation of each key: as literal text, or with
    /// the request's wildcards as patterns.
    pub fn test_with_wildcards(
        self,
        keys: &[Element],
        set: &ValueSet,
        budget: &mut StepBudget,
    ) -> glob::Result<bool> {
        let members = if self.is_negated { &[] } else { set.elements() };
        let members =
            members.iter().map(|member| PatternTree::from_element(member, Side::Value, budget));
        let members = members.collect::<Result<Vec<_>, _>>()?;
        for key in keys {
            let is_member = set.contains(&key.value);
            let is_true = is_member == Some(!self.is_negated)
                || can_match_range(key, set)
                || match self.is_negated {
                    true => is_member.is_some() && exceeds_set(key, set),
                    false => {
                        (key.has_request_wildcard() || set.has_request_wildcard())
                            && PatternTree::from_element(key, Side::Key, budget)?
                                .overlaps_any(&members, budget)?
                    }
                };
            if is_true != self.requires_all {
                return Ok(is_true);
            }
        }
        Ok(self.requires_all)
    }
}

/// Whether `key` is a pattern for values that can be inside the set's range, or outside it.
fn can_match_range(key: &Element, set: &ValueSet) -> bool {
    set.range().filter(|_| key.has_request_wildcard()).is_some_and(|range| {
        generate_samples(key).iter().any(|sample| range.contains(sample).is_some())
    })
}

/// Whether `key` is a pattern that also matches text outside the set.
fn exceeds_set(key: &Element, set: &ValueSet) -> bool {
    let pattern = key.value.as_string().filter(|_| key.has_request_wildcard());
    pattern.is_some_and(|pattern| !set.covers_pattern(pattern))
}
