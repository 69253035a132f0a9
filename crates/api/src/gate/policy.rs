//! The policy and its rules.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ContextEntry, FailureAction, Match, Validation, build_any_json_schema};

/// The rules, and the action when a rule is violated or cannot be evaluated.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "security.rancher.io",
    version = "v1alpha1",
    kind = "ClusterPolicy",
    shortname = "cpol",
    category = "palisade",
    status = "ClusterPolicyStatus",
    derive = "PartialEq",
    doc = "Admission rules that can call a JSON service or the API server during evaluation.",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ClusterPolicySpec {
    /// Every rule that matches a request is evaluated.
    pub rules: Vec<Rule>,

    /// The action when a rule without its own failureAction is violated. Audit (the default) warns
    /// and reports. Enforce denies the request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validation_failure_action: Option<FailureAction>,

    /// The action when an Enforce rule cannot be evaluated, for example because its call fails.
    /// Fail (the default) denies the request. Ignore admits it with a warning. An Audit rule never
    /// denies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<FailurePolicy>,

    /// Only false is accepted: admission requests are evaluated, and stored objects are not
    /// scanned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub background: Option<bool>,
}

/// The action when an Enforce rule cannot be evaluated.
/// Fail denies the request, and Ignore admits it with a warning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "variant docs drop null from an optional field's CRD enum")]
pub enum FailurePolicy {
    #[default]
    Fail,
    Ignore,
}

/// One admission rule: the requests that it matches, its data sources and its deny conditions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// The rule's name in messages. It must be unique within the policy.
    pub name: String,

    /// The requests that the rule evaluates. A rule for Pods also evaluates the pod templates of
    /// workloads.
    #[serde(rename = "match")]
    pub matches: Match,

    /// The requests to skip even though they match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exclude: Option<Match>,

    /// Named data for the rule's expressions. An entry is loaded when it is first used, and may use
    /// the entries before it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub context: Vec<ContextEntry>,

    /// The rule is skipped unless these conditions are true. The syntax is that of
    /// validate.deny.conditions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "build_any_json_schema")]
    pub preconditions: Option<Value>,

    /// The conditions that violate the rule, and the message to return.
    pub validate: Validation,
}

/// Whether the policy is active.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterPolicyStatus {
    /// The generation of the spec that the conditions describe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready is true once the policy is valid, the webhook is registered for its kinds, and the
    /// reader account may read its literal API paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
