//! Computes the annotation that client-side `kubectl apply` compares a file with.
//!
//! kubectl removes a field only if the annotation has it and the file does not. The annotation must
//! therefore have every field of a WorkloadPolicy's spec, whichever client wrote that field.

use kube::{Resource, core::ObjectMeta};
use palisade_api::{WorkloadPolicy, WorkloadPolicySpec, names::PROMOTED_FROM_ANNOTATION};
use serde::Deserialize;
use serde_json::{Value, json};

/// The key of the annotation.
pub const LAST_APPLIED_ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Half of the API server's limit on the total size of an object's annotations.
const MAX_RECORDED_SPEC_BYTES: usize = 128 * 1024;

/// Returns the new value of the annotation for a policy with this `metadata` and `spec`, or `None`
/// if the annotation is up to date or not needed.
pub fn plan_annotation(metadata: &ObjectMeta, spec: &Value) -> Option<String> {
    let annotations = metadata.annotations.as_ref()?;
    let stored = annotations.get(LAST_APPLIED_ANNOTATION);
    // Flux removes the annotation from the objects that it applies, and would do so repeatedly.
    let mut managers = metadata.managed_fields.iter().flatten();
    let is_server_side = managers.any(|manager| manager.operation.as_deref() == Some("Apply"));
    if stored.is_none() && (is_server_side || !annotations.contains_key(PROMOTED_FROM_ANNOTATION)) {
        return None;
    }
    let stored = stored.and_then(|text| serde_json::from_str(text).ok()).filter(Value::is_object);
    let mut manifest = stored.unwrap_or_else(|| {
        json!({
            "apiVersion": WorkloadPolicy::api_version(&()),
            "kind": WorkloadPolicy::kind(&()),
            "metadata": {"name": metadata.name},
        })
    });
    if is_equivalent(&manifest["spec"], spec) {
        return None;
    }
    let mut recorded = spec.clone();
    if spec.to_string().len() > MAX_RECORDED_SPEC_BYTES {
        clear_lists(&mut recorded);
    }
    (manifest["spec"] != recorded).then(|| {
        manifest["spec"] = recorded;
        manifest.to_string()
    })
}

/// Whether two specs differ at most in the defaults that the API server adds.
fn is_equivalent(left: &Value, right: &Value) -> bool {
    let parse = |spec| WorkloadPolicySpec::deserialize(spec).ok();
    left == right || parse(left).is_some_and(|left| Some(left) == parse(right))
}

/// Empties each list in `value`. kubectl needs only a list's key to remove the list.
fn clear_lists(value: &mut Value) {
    match value {
        Value::Array(items) => items.clear(),
        Value::Object(fields) => fields.values_mut().for_each(clear_lists),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_spec(executables: Value) -> Value {
        json!({"mode": "protect", "rulesByContainer": {"app": {"executables": executables}}})
    }

    fn plan_manifest(annotations: Value, operation: &str, spec: &Value) -> Option<Value> {
        let managers = json!([{"operation": operation}]);
        let metadata =
            json!({"name": "web", "annotations": annotations, "managedFields": managers});
        let text = plan_annotation(&serde_json::from_value(metadata).unwrap(), spec)?;
        Some(serde_json::from_str(&text).unwrap())
    }

    #[test]
    fn adds_annotation_only_to_promoted_policy_that_was_not_applied_server_side() {
        let (promoted, spec) = (json!({PROMOTED_FROM_ANNOTATION: "1"}), build_spec(json!({})));
        let manifest = plan_manifest(promoted.clone(), "Update", &spec).unwrap();
        assert_eq!((&manifest["kind"], &manifest["spec"]), (&json!("WorkloadPolicy"), &spec));
        assert_eq!(plan_manifest(promoted, "Apply", &spec), None);
        assert_eq!(plan_manifest(json!({"team": "shop"}), "Update", &spec), None);
    }

    #[test]
    fn records_edit_preserves_applied_metadata_and_ignores_defaults() {
        let mut applied = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"mode": "protect"}});
        let annotations = json!({LAST_APPLIED_ANNOTATION: applied.to_string()});
        let defaulted = json!({"mode": "protect", "rulesByContainer": {}});
        assert_eq!(plan_manifest(annotations.clone(), "Update", &defaulted), None);
        applied["spec"] = build_spec(json!({"mutable": ["/tmp/"]}));
        assert_eq!(plan_manifest(annotations, "Update", &applied["spec"]), Some(applied));
    }

    #[test]
    fn replaces_malformed_annotation() {
        let spec = build_spec(json!({}));
        for text in ["", "[]", "7", "{", r#"{"spec": 1}"#] {
            let manifest = plan_manifest(json!({LAST_APPLIED_ANNOTATION: text}), "Update", &spec);
            assert_eq!(manifest.unwrap()["spec"], spec, "{text}");
        }
    }

    #[test]
    fn records_only_keys_of_large_spec_and_converges() {
        let spec = build_spec(json!({"allowed": vec!["/a".repeat(100); 2000]}));
        let manifest = plan_manifest(json!({PROMOTED_FROM_ANNOTATION: "1"}), "Update", &spec);
        let manifest = manifest.unwrap();
        assert_eq!(manifest["spec"], build_spec(json!({"allowed": []})));
        let annotations = json!({LAST_APPLIED_ANNOTATION: manifest.to_string()});
        assert_eq!(plan_manifest(annotations, "Update", &spec), None);
    }
}
