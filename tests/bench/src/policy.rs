//! The WorkloadPolicies that the benchmarks enforce.

use serde_json::{Map, Value, json};

/// Returns 20 programs of the debian image.
pub fn build_typical_allow_list() -> Vec<String> {
    "bash sleep cat chmod cp cut date dd df du env grep head id ln ls mkdir mv rm sed"
        .split(' ')
        .map(|name| format!("/usr/bin/{name}"))
        .collect()
}

/// Builds a protect-mode policy that allows `allowed` in each of `containers`.
pub fn build_policy(name: &str, containers: &[&str], allowed: &[String]) -> Value {
    let rules = json!({"rules": {"executables": {"allowed": allowed}}});
    let rules: Map<_, _> =
        containers.iter().map(|container| (container.to_string(), rules.clone())).collect();
    json!({
        "apiVersion": "security.rancher.io/v1alpha1",
        "kind": "WorkloadPolicy",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"mode": "protect", "rulesByContainer": rules},
    })
}
