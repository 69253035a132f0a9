//! Evaluates the rules that match a request, and runs their calls concurrently.

use std::collections::HashMap;

use futures::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::time::Instant;

use super::{context::load_entry, evaluation::Evaluation, rule::evaluate_rule, verdict::Outcome};
use crate::{
    call::ApiCallClient,
    compile::{Policy, Rule},
    request::Variables,
};

pub struct MatchedRule<'a> {
    pub policy: &'a Policy,
    pub rule: &'a Rule,
    /// Whether the rule is evaluated against a workload's pod template.
    pub is_template: bool,
}

/// Returns the outcome of each of `rules`. `variables` are those of the request and of its pod
/// template.
pub async fn evaluate_rules(
    rules: &[MatchedRule<'_>],
    variables: &mut [Variables<'_>; 2],
    client: &impl ApiCallClient,
    deadline: Instant,
) -> Vec<Outcome> {
    variables[0].result_cache.reserve(rules.len());
    let mut outcomes = vec![Outcome::Skip; rules.len()];
    let mut run_pass = |index: usize, mut replies: HashMap<_, _>| {
        let MatchedRule { rule, is_template, .. } = rules[index];
        let variables = &mut variables[usize::from(is_template)];
        let mut evaluation =
            Evaluation::new(&rule.slots, load_entry, variables, &replies, deadline);
        if let Some(outcome) = evaluate_rule(rule, &mut evaluation) {
            outcomes[index] = outcome.sanitize();
            return None;
        }
        let fetches = evaluation.pending_fetches.into_iter();
        let fetches = join_all(
            fetches.map(|(key, fetch)| fetch.run(client, deadline).map(|reply| (key, reply))),
        );
        Some(Box::pin(async move {
            replies.extend(fetches.await);
            (index, replies)
        }))
    };
    let initial_fetches: Vec<_> =
        (0..rules.len()).filter_map(|index| run_pass(index, HashMap::default())).collect();
    // An empty `FuturesUnordered` allocates, and most requests make no call.
    if !initial_fetches.is_empty() {
        let mut in_flight: FuturesUnordered<_> = initial_fetches.into_iter().collect();
        while let Some((index, replies)) = in_flight.next().await {
            in_flight.extend(run_pass(index, replies));
        }
    }
    outcomes
}
