//! ClusterPolicy manifests, and a service for their `apiCall` entries.

mod service;

use serde_json::{Value, json};
pub use service::Service;

use crate::{Namespace, kubectl, manifest::build_resource};

/// Builds an enforcing ClusterPolicy named `NAMESPACE-SUFFIX`. `rules` must match nothing outside
/// `ns`.
pub fn build_cluster_policy(
    ns: &Namespace,
    suffix: &str,
    rules: impl IntoIterator<Item = Value>,
) -> Value {
    let spec = json!({"validationFailureAction": "Enforce", "rules": Value::from_iter(rules)});
    build_resource("ClusterPolicy", &format!("{}-{suffix}", ns.name), spec)
}

/// Builds a rule that denies the creation of every object of `kind` in `ns`.
pub fn build_deny_rule(ns: &Namespace, name: &str, kind: &str) -> Value {
    let resources = json!({"kinds": [kind], "namespaces": [ns.name], "operations": ["CREATE"]});
    json!({"name": name, "match": {"resources": resources}, "validate": {"message": "no", "deny": {}}})
}

/// Builds a rule that denies the creation of the ConfigMap `name`, and echoes the result of
/// `api_call` in its message as `<<JSON>>`.
pub fn build_echo_rule(ns: &Namespace, name: &str, api_call: Value) -> Value {
    let mut rule = build_deny_rule(ns, name, "ConfigMap");
    rule["match"]["resources"]["names"] = json!([name]);
    rule["context"] = json!([{"name": "reply", "apiCall": api_call}]);
    rule["validate"] = json!({
        "message": "<<{{ to_string([reply]) }}>>",
        "deny": {"conditions": [{"key": "{{ type(reply) }}", "operator": "NotEquals", "value": "null"}]},
    });
    rule
}

/// Applies a ClusterPolicy that is deleted with `ns`, and waits until it is Ready.
#[track_caller]
pub fn apply_and_wait_ready(ns: &mut Namespace, policy: &Value) {
    ns.apply_cluster_wide(policy);
    wait_until_policy_ready(policy["metadata"]["name"].as_str().unwrap_or_default());
}

/// Waits until the ClusterPolicy named `policy` is Ready.
#[track_caller]
pub fn wait_until_policy_ready(policy: &str) {
    kubectl("wait --for=condition=Ready --timeout=2m clusterpolicy").arg(policy).expect_success();
}
