//! The results of evaluating the matching rules against a request.

use std::fmt;

use palisade_api::gate::FailureAction;

/// The length at which a message is truncated.
const MAX_CHARACTERS: usize = 1000;

/// The result of evaluating one admission request.
#[derive(Clone, Debug, Default)]
pub struct Verdict<'a> {
    /// One result per matching rule, ordered by policy name and then by position in the policy.
    pub results: Vec<RuleResult<'a>>,
    /// Whether the request's kind, namespace or user is exempt from every policy.
    pub is_exempt: bool,
}

/// The result of one rule.
#[derive(Clone, Debug)]
pub struct RuleResult<'a> {
    /// The name of the rule's ClusterPolicy.
    pub policy: &'a str,
    /// The rule's name.
    pub rule: &'a str,
    /// Whether the rule is enforced or only audited.
    pub action: FailureAction,
    /// The outcome of the rule's conditions.
    pub outcome: Outcome,
    /// Whether this result denies the request.
    pub denies: bool,
}

/// The outcome of a rule, before `failureAction` and `failurePolicy` apply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request satisfies the rule.
    Pass,
    /// The preconditions are false, or a loop had no element to evaluate.
    Skip,
    /// The request violates the rule.
    Fail(String),
    /// The rule could not be evaluated.
    Error(String),
}

impl Outcome {
    /// Returns the message of a violation or an error.
    pub fn message(&self) -> Option<&str> {
        if let Self::Fail(message) | Self::Error(message) = self { Some(message) } else { None }
    }

    /// Replaces control characters and truncates the message, which can contain text from the
    /// request and is written to a header, a log and an Event.
    pub(crate) fn sanitize(mut self) -> Self {
        if let Self::Fail(message) | Self::Error(message) = &mut self {
            let replace = |character: char| if character.is_control() { ' ' } else { character };
            let mut characters = message.chars().map(replace);
            let truncated: String = characters.by_ref().take(MAX_CHARACTERS).collect();
            *message = truncated + if characters.next().is_some() { "…" } else { "" };
        }
        self
    }
}

impl Verdict<'_> {
    /// Returns the denial message, with one line per rule, or `None` if the request is allowed.
    pub fn format_denial(&self) -> Option<String> {
        let denying = self.results.iter().filter(|result| result.denies);
        let lines: Vec<_> = denying.map(RuleResult::to_string).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    }

    /// Returns the violations and errors that do not deny the request.
    pub fn format_warnings(&self) -> impl Iterator<Item = String> {
        let allowing = self.results.iter().filter(|result| !result.denies);
        allowing.filter(|result| result.outcome.message().is_some()).map(RuleResult::to_string)
    }
}

impl fmt::Display for RuleResult<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "policy {}, rule {}: ", self.policy, self.rule)?;
        formatter.write_str(match &self.outcome {
            Outcome::Pass => "passed",
            Outcome::Skip => "skipped",
            Outcome::Fail(message) | Outcome::Error(message) => message,
        })
    }
}
