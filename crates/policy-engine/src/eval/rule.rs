//! Evaluates the preconditions, deny conditions and loops of a rule.

use super::{
    condition::{Evidence, evaluate_conditions},
    evaluation::{Evaluation, Interrupt, Result},
    query::evaluate_query,
    template::render_message,
    verdict::Outcome,
};
use crate::{
    compile::{Block, Check, Loop, Rule},
    json,
};

const DEFAULT_MESSAGE: &str = "the rule's deny conditions are true";
const WILDCARD_NOTE: &str = " (a * or ? in the request counts as a wildcard)";

/// Returns `None` if the pending fetches of `evaluation` must complete first.
pub fn evaluate_rule(rule: &Rule, evaluation: &mut Evaluation) -> Option<Outcome> {
    match evaluate_block(&rule.block, evaluation) {
        Ok(violation @ Outcome::Fail(_)) => Some(violation),
        Ok(outcome) => match &evaluation.comparison_error {
            Some(error) => Some(Outcome::Error(error.to_string())),
            None => Some(outcome),
        },
        Err(Interrupt::Error(error)) => Some(Outcome::Error(error.to_string())),
        Err(Interrupt::Pending | Interrupt::Dependency(_)) => None,
    }
}

fn evaluate_block(block: &Block, evaluation: &mut Evaluation) -> Result<Outcome> {
    let Some(evidence) = evaluate_conditions(&block.preconditions, evaluation)? else {
        return Ok(Outcome::Skip);
    };
    Ok(annotate_violation(evaluate_check(block, evaluation)?, &evidence))
}

fn evaluate_check(block: &Block, evaluation: &mut Evaluation) -> Result<Outcome> {
    let (conditions, message) = match &block.check {
        Check::Deny { conditions, message } => (conditions, message),
        Check::Loops(loops) => return evaluate_loops(loops, evaluation),
    };
    let Some(evidence) = evaluate_conditions(conditions, evaluation)? else {
        return Ok(Outcome::Pass);
    };
    let mut messages = Vec::new();
    for text in [&message].into_iter().chain(&evidence.messages) {
        messages.push(render_message(text, evaluation)?);
    }
    let mut messages: Vec<_> = messages.iter().map(|message| message.trim()).collect();
    messages.retain(|message| !message.is_empty());
    let message =
        if messages.is_empty() { DEFAULT_MESSAGE.to_owned() } else { messages.join("; ") };
    Ok(annotate_violation(Outcome::Fail(message), &evidence))
}

/// Appends a note to a violation that depends on a wildcard in the request.
fn annotate_violation(mut outcome: Outcome, evidence: &Evidence) -> Outcome {
    if let Outcome::Fail(message) = &mut outcome
        && evidence.uses_request_wildcard
        && !message.ends_with(WILDCARD_NOTE)
    {
        *message += WILDCARD_NOTE;
    }
    outcome
}

/// The first failing element determines the outcome. Evaluation continues past an element with a
/// pending call, so that the calls of all elements run concurrently.
fn evaluate_loops(loops: &[Loop], evaluation: &mut Evaluation) -> Result<Outcome> {
    let mut result = Ok(Outcome::Skip);
    for Loop { list, slots, block } in loops {
        let list = match evaluate_query(list, evaluation) {
            Ok(list) => list,
            Err(interrupt) => return result.and(Err(interrupt)),
        };
        let elements = json::as_items(&list);
        for element in elements.iter().enumerate().filter(|(_, element)| !element.is_null()) {
            let evaluate = |evaluation: &mut Evaluation| evaluate_block(block, evaluation);
            match evaluation.with_element(slots.clone(), element, evaluate) {
                Ok(Outcome::Skip) => {}
                Ok(Outcome::Pass) => result = result.and(Ok(Outcome::Pass)),
                Err(Interrupt::Pending) => result = Err(Interrupt::Pending),
                failure => return result.and(failure),
            }
        }
    }
    result
}
