//! Compares operands with the request's `*` and `?` read as wildcards.
//!
//! A true condition can only move a rule towards denial, in both `preconditions` and `deny`. A
//! condition is therefore true if either interpretation of the request's wildcards, as literal text
//! or as patterns, makes it true.

use std::collections::BTreeMap;

use jmespath::Variable;

use super::{
    element::{Element, Source},
    glob::{Glob, Result, StepBudget},
    value_set::get_scalar_text,
};

/// A JSON value whose scalars are patterns.
pub enum PatternTree<'a> {
    Null,
    Scalar(Glob),
    List(Vec<Self>),
    Object(BTreeMap<&'a str, Self>),
}

/// Which operand of a condition an element belongs to. Trusted wildcards count in `value` only.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Key,
    Value,
}

impl<'a> PatternTree<'a> {
    pub fn from_element(element: &'a Element, side: Side, budget: &mut StepBudget) -> Result<Self> {
        let Element { value, source } = element;
        match source {
            Source::Request => Self::from_json(value, true, budget),
            Source::Trusted => {
                Self::from_json(value, side == Side::Value && value.is_string(), budget)
            }
            Source::Mixed(segments) => {
                let mut glob = Glob::default();
                for (text, is_request) in segments {
                    budget.consume(1 + text.len())?;
                    glob.push_str(text, *is_request || side == Side::Value);
                }
                Ok(Self::Scalar(glob))
            }
        }
    }

    fn from_json(value: &'a Variable, is_pattern: bool, budget: &mut StepBudget) -> Result<Self> {
        let text = get_scalar_text(value);
        budget.consume(1 + text.as_ref().map_or(0, |text| text.len()))?;
        Ok(match (value, text) {
            (Variable::Array(items), _) => {
                let items = items.iter().map(|item| Self::from_json(item, is_pattern, budget));
                Self::List(items.collect::<Result<_>>()?)
            }
            (Variable::Object(members), _) => {
                let members = members.iter().map(|(key, member)| {
                    Ok((key.as_str(), Self::from_json(member, is_pattern, budget)?))
                });
                Self::Object(members.collect::<Result<_>>()?)
            }
            (_, Some(text)) => {
                let mut glob = Glob::default();
                glob.push_str(&text, is_pattern);
                Self::Scalar(glob)
            }
            (_, None) => Self::Null,
        })
    }

    /// Whether some JSON value matches both trees.
    pub fn overlaps(&self, other: &Self, budget: &mut StepBudget) -> Result<bool> {
        budget.consume(1)?;
        match (self, other) {
            (Self::Null, Self::Null) => Ok(true),
            (Self::Scalar(left), Self::Scalar(right)) => left.overlaps(right, budget),
            (Self::List(left), Self::List(right)) if left.len() == right.len() => {
                PatternTree::overlap_pairwise(left.iter().zip(right), budget)
            }
            (Self::Object(left), Self::Object(right)) if left.len() == right.len() => {
                budget.consume(left.keys().map(|key| 1 + key.len()).sum())?;
                Ok(left.keys().eq(right.keys())
                    && PatternTree::overlap_pairwise(left.values().zip(right.values()), budget)?)
            }
            _ => Ok(false),
        }
    }

    fn overlap_pairwise(
        pairs: impl Iterator<Item = (&'a Self, &'a Self)>,
        budget: &mut StepBudget,
    ) -> Result<bool> {
        for (left, right) in pairs {
            if !left.overlaps(right, budget)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn overlaps_any(&self, others: &[Self], budget: &mut StepBudget) -> Result<bool> {
        for other in others {
            if self.overlaps(other, budget)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Returns sample values that match `element` as a pattern, to test whether the pattern can match
/// an ordered value. Such a pattern is assumed to match values on both sides of any bound.
pub fn generate_samples(element: &Element) -> Vec<Variable> {
    let text = element.value.as_string().filter(|_| element.has_request_wildcard());
    let Some(text) = text else { return vec![(*element.value).clone()] };
    let expand = |digits| Variable::String(text.replace('?', "1").replace('*', digits));
    ["1", "1.1", "1.1.1"].map(expand).into()
}
