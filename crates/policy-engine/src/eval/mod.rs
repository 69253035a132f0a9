//! Selects the compiled rules that match an admission request, and evaluates them.

mod api_call;
mod comparison;
mod condition;
mod context;
mod deadline;
mod error;
mod evaluation;
mod executor;
mod fetch;
mod index;
mod operand;
mod query;
mod rule;
mod rule_index;
mod template;
mod verdict;

pub use self::{
    deadline::{TIMEOUT_SECONDS, get_evaluation_timeout},
    index::{EXEMPT_KINDS, Index},
    verdict::{Outcome, RuleResult, Verdict},
};
