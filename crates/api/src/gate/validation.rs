//! The conditions that violate a rule.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{ContextEntry, build_any_json_schema};

/// The check that a rule performs. Set either deny or foreach.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Validation {
    /// The message returned to the requesting user. It may contain {{ }} expressions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,

    /// Audit warns and reports. Enforce denies the request. The default is the policy's
    /// validationFailureAction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_action: Option<FailureAction>,

    /// The rule is violated when these conditions are true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deny: Option<Deny>,

    /// The rule is violated when any element of these lists is denied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub foreach: Vec<ForEach>,
}

/// The action when a rule is violated.
/// Audit warns and reports, and Enforce denies the request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "variant docs drop null from an optional field's CRD enum")]
pub enum FailureAction {
    #[default]
    #[serde(alias = "audit")]
    Audit,
    #[serde(alias = "enforce")]
    Enforce,
}

/// Denies a request if the conditions are true, or always if there are none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Deny {
    /// Lists named any and all, or one plain list that is equivalent to all. A condition has a key,
    /// an operator, a value and optionally a message. The operators are Equals, NotEquals, AnyIn,
    /// AllIn, AnyNotIn, AllNotIn, In, NotIn, GreaterThan, GreaterThanOrEquals, LessThan,
    /// LessThanOrEquals, and the last four with the prefix Duration. The policy's wildcards * and ?
    /// apply only in value. A condition is also true if it is true when * and ? in the request's
    /// data are treated as wildcards. Operands that cannot be compared are an error, which is
    /// handled according to failurePolicy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "build_any_json_schema")]
    pub conditions: Option<Value>,
}

/// Evaluates each element of a list, which expressions read as element and elementIndex.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForEach {
    /// A JMESPath expression, without braces, such as request.object.spec.containers.
    pub list: String,

    /// Named data that is loaded again for each element.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub context: Vec<ContextEntry>,

    /// An element is skipped unless these conditions are true. The syntax is that of
    /// deny.conditions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "build_any_json_schema")]
    pub preconditions: Option<Value>,

    /// The element is denied when these conditions are true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deny: Option<Deny>,

    /// Nested loops, instead of deny. The outermost element is element0, the next element1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "build_any_json_schema")]
    pub foreach: Vec<ForEach>,
}
