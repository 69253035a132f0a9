//! Evaluates ClusterPolicies, for both the admission webhook and the kubectl plugin.
//!
//! [`Policy::compile`] validates a policy once. An [`Index`] of policies evaluates each [`Review`],
//! and makes outbound calls through an [`ApiCallClient`], such as [`client::Client`].

mod call;
pub mod client;
mod compile;
pub mod discovery;
mod eval;
mod field;
mod jmespath;
mod json;
mod matching;
mod operators;
mod pattern;
pub mod registration;
mod request;
mod units;

pub use self::{
    call::{ApiCallClient, Auth, Call, CallError, Target, Trust},
    compile::Policy,
    eval::{
        EXEMPT_KINDS, Index, Outcome, RuleResult, TIMEOUT_SECONDS, Verdict, get_evaluation_timeout,
    },
    jmespath::{Expression, ExpressionError},
    json::Json,
    matching::{Kind, NAMESPACE_NAME_LABEL},
    pattern::{Pattern, PatternTooLongError},
    request::{GroupVersionKind, Review, UserInfo, find_pod_path},
};
