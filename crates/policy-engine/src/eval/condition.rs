//! Evaluates the `any` and `all` lists of conditions.

use super::{
    comparison::{Truth, evaluate_comparison},
    error::EvalError,
    evaluation::{Evaluation, Result},
};
use crate::compile::{Condition, Conditions, Text};

/// The conditions that made a list of conditions true.
#[derive(Default)]
pub struct Evidence<'p> {
    /// The messages of those conditions.
    pub messages: Vec<&'p Text>,
    /// Whether one of those conditions is true only with a request wildcard interpreted as a
    /// pattern.
    pub uses_request_wildcard: bool,
}

/// Returns `None` unless `conditions` are true. Evaluation short-circuits, so a later condition
/// makes no call once the result is known.
///
/// Operands that cannot be compared set `evaluation.comparison_error` and do not stop the rule.
/// Under `failurePolicy: Ignore`, stopping would let one such value hide a violation.
pub fn evaluate_conditions<'p>(
    conditions: &'p Conditions,
    evaluation: &mut Evaluation,
) -> Result<Option<Evidence<'p>>> {
    let mut evidence = Evidence::default();
    'lists: for alternatives in
        conditions.any.as_deref().into_iter().chain(conditions.all.chunks(1))
    {
        let mut first_error = None;
        for Condition { comparison, message, field, operator_name: operator } in alternatives {
            match evaluate_comparison(comparison, evaluation)? {
                Truth::False => {}
                Truth::Incomparable(types) => {
                    first_error.get_or_insert_with(|| EvalError::Incomparable {
                        field: field.clone(),
                        operator,
                        types,
                    });
                }
                truth => {
                    evidence.messages.extend(message);
                    evidence.uses_request_wildcard |= matches!(truth, Truth::TrueAsPattern);
                    continue 'lists;
                }
            }
        }
        if evaluation.comparison_error.is_none() {
            evaluation.comparison_error = first_error;
        }
        return Ok(None);
    }
    Ok(Some(evidence))
}
