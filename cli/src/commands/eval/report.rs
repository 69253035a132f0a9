//! Prints verdicts.

use anyhow::Result;
use palisade_policy_engine::{Outcome, RuleResult, Verdict};
use serde_json::{Value, json};

use super::request::Object;
use crate::output::{self, Output, render};

pub fn print_verdicts<'a>(
    verdicts: impl Iterator<Item = (&'a Object, &'a Verdict<'a>)>,
    output: &Output,
) -> Result<()> {
    if let Some(format) = output.format {
        let items: Vec<_> =
            verdicts.map(|(object, verdict)| build_json_item(object, verdict)).collect();
        return output::print(&render(&json!({"items": items}), format)?);
    }
    for (object, verdict) in verdicts {
        let denial = verdict.format_denial();
        let decision = match denial {
            Some(_) => "denied",
            None if verdict.is_exempt => "allowed, as it is exempt from every policy",
            None if verdict.results.is_empty() => "allowed, as no rule matches",
            None => "allowed",
        };
        output.print_line(format!("{}: {decision}", object.format_ref()));
        denial.unwrap_or_default().lines().for_each(|line| output.print_line(format!("  {line}")));
        verdict.format_warnings().for_each(output::print_warning);
    }
    Ok(())
}

fn build_json_item(object: &Object, verdict: &Verdict) -> Value {
    let result = |RuleResult { policy, rule, action, outcome, .. }: &RuleResult| {
        let result = match outcome {
            Outcome::Pass => "pass",
            Outcome::Skip => "skip",
            Outcome::Fail(_) => "fail",
            Outcome::Error(_) => "error",
        };
        json!({"policy": policy, "rule": rule, "action": action, "result": result, "message": outcome.message()})
    };
    json!({
        "kind": object.kind.kind,
        "namespace": object.namespace,
        "name": object.name,
        "allowed": verdict.format_denial().is_none(),
        "results": verdict.results.iter().map(result).collect::<Vec<_>>(),
    })
}
