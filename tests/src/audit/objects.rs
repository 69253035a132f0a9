//! Builds the objects of the audit API group, and waits for their status.

use serde_json::{Value, json};

use crate::{Namespace, get_condition, manifest};

/// Builds an object of a kind in the audit API group.
pub fn build_audit_resource(kind: &str, name: &str, spec: Value) -> Value {
    let mut object = manifest::build_resource(kind, name, spec);
    object["apiVersion"] = "configbutler.ai/v1alpha1".into();
    object
}

/// Builds a WatchRule that refers to the GitRepoConfig `config` in the rule's own namespace.
pub fn build_watch_rule(name: &str, config: &str, rules: Value) -> Value {
    build_audit_resource(
        "WatchRule",
        name,
        json!({"gitRepoConfigRef": {"name": config}, "rules": rules}),
    )
}

/// Builds a ClusterWatchRule that refers to the GitRepoConfig `config` in `ns`.
pub fn build_cluster_watch_rule(name: &str, ns: &Namespace, config: &str, rules: Value) -> Value {
    let config = json!({"namespace": ns.name, "name": config});
    build_audit_resource(
        "ClusterWatchRule",
        name,
        json!({"gitRepoConfigRef": config, "rules": rules}),
    )
}

/// Builds a Secret with `string_data` as its `stringData`.
pub fn build_secret(name: &str, string_data: &Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": string_data})
}

/// Waits until the `Ready` condition for the current generation of `object` has `reason`, and
/// returns the object.
#[track_caller]
pub fn wait_for_reason(ns: &Namespace, object: &str, reason: &str) -> Value {
    ns.wait_for_object(object, |object| {
        let ready = get_condition(object, "Ready");
        let observed = ready.get("observedGeneration");
        ready["reason"] == reason
            && observed.is_none_or(|generation| *generation == object["metadata"]["generation"])
    })
}
