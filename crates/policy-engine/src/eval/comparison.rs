//! Applies a condition's operator to its key and value.

use std::{ptr, slice};

use jmespath::Variable;

use super::{
    error::EvalError,
    evaluation::{Evaluation, Result},
    operand::split_operand,
    template::render_template,
};
use crate::{
    compile::{Comparison, Operator},
    json::{self, Json},
    operators::{
        Membership, Split, ValueSet, describe_type, generate_samples, has_wildcard, test_equality,
    },
};

pub enum Truth {
    False,
    True,
    /// True only with a wildcard from the request read as a pattern.
    TrueAsPattern,
    /// The types of a key and a value that cannot be compared.
    Incomparable([&'static str; 2]),
}

impl From<bool> for Truth {
    fn from(is_true: bool) -> Self {
        if is_true { Self::True } else { Self::False }
    }
}

pub fn evaluate_comparison(comparison: &Comparison, evaluation: &mut Evaluation) -> Result<Truth> {
    let key = render_template(&comparison.key, evaluation)?;
    let value = render_template(&comparison.value, evaluation)?;
    let describe_types = || Truth::Incomparable([describe_type(&key), describe_type(&value)]);
    let (membership, keys) = match comparison.operator {
        Operator::Order(compare, test) => {
            if let Some(ordering) = compare(&key, &value) {
                return Ok(test(ordering).into());
            }
            // The operands have no order as literal text. A pattern from the request can still
            // match a value that makes the condition true.
            let mut sample_operand = |template, operand| -> Result<Vec<Variable>> {
                let elements = split_operand(template, operand, Split::None, evaluation)?;
                Ok(elements.iter().flat_map(generate_samples).collect())
            };
            let keys = sample_operand(&comparison.key, &key)?;
            let values = sample_operand(&comparison.value, &value)?;
            let has_order =
                keys.iter().any(|key| values.iter().any(|value| compare(key, value).is_some()));
            return Ok(if has_order { Truth::TrueAsPattern } else { describe_types() });
        }
        Operator::Equals { is_negated } => {
            let has_same_shape =
                key.is_array() == value.is_array() && key.is_object() == value.is_object();
            if !(has_same_shape && (has_wildcard(&key) || has_wildcard(&value))) {
                return Ok(match test_equality(&key, &value) {
                    Some(is_equal) => (is_equal != is_negated).into(),
                    None if comparison.has_default(&key, &value) => is_negated.into(),
                    None => describe_types(),
                });
            }
            (Membership { requires_all: false, is_negated }, slice::from_ref(&key))
        }
        Operator::In(_) if key.is_object() => return Err(EvalError::ObjectKey.into()),
        Operator::In(membership) => (membership, json::as_items(&key)),
    };
    with_value_set(comparison, &value, evaluation, |set, evaluation| {
        let is_member = |key: &Variable| {
            set.contains(key).or_else(|| comparison.has_default(key, &value).then_some(false))
        };
        let truth = match membership.test_as_text(keys, is_member) {
            Ok(true) => return Ok(Truth::True),
            Ok(false) => Truth::False,
            Err(key) => {
                let first = set.elements().first().map_or(&value, |first| &first.value);
                let value_type =
                    if set.range().is_some() { "a range" } else { describe_type(first) };
                Truth::Incomparable([describe_type(key), value_type])
            }
        };
        let can_differ = !membership.is_negated || set.can_be_exceeded();
        let needs_patterns = can_differ
            && (set.has_request_wildcard()
                || has_wildcard(&key) && evaluation.is_request_data(comparison.key.get_taint()));
        if !needs_patterns {
            return Ok(truth);
        }
        let split = comparison.operator.get_splits().0;
        let keys = split_operand(&comparison.key, &key, split, evaluation)?;
        // An error could be ignored by `failurePolicy`, so the condition is true if the budget
        // runs out.
        let is_true = membership.test_with_wildcards(&keys, set, &mut evaluation.wildcard_budget);
        Ok(if is_true.unwrap_or(true) { Truth::TrueAsPattern } else { truth })
    })
}

/// Calls `test` with the set for `value`, which is rebuilt only if `value` has changed.
fn with_value_set(
    comparison: &Comparison,
    value: &Json,
    evaluation: &mut Evaluation,
    test: impl FnOnce(&ValueSet, &mut Evaluation) -> Result<Truth>,
) -> Result<Truth> {
    if let Some(set) = &comparison.constant_set {
        return test(set, evaluation);
    }
    let sets = &mut evaluation.value_sets;
    let index = sets.iter().position(|(owner, ..)| ptr::eq(*owner, comparison));
    let set = match index.map(|index| sets.swap_remove(index)) {
        Some((_, cached_value, set)) if Json::ptr_eq(&cached_value, value) => set,
        _ => {
            let Comparison { operator, value: template, .. } = comparison;
            let range = operator.parse_range(value, !template.get_taint().direct)?;
            let elements = split_operand(template, value, operator.get_splits().1, evaluation)?;
            ValueSet::new(elements, range)?
        }
    };
    let truth = test(&set, evaluation);
    evaluation.value_sets.push((comparison, value.clone(), set));
    truth
}
