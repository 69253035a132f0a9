//! Removes the fields that the API server sets, and would reject or overwrite if a file were
//! applied.

use serde_json::{Value, value::RawValue};

use super::insert_apply_guard;
use crate::{Object, ResourceType};

const METADATA_FIELDS: &[&str] = &[
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The finalizers that the API server adds when a deletion starts.
const DELETION_FINALIZERS: &[&str] =
    &["foregroundDeletion", "orphan", "customresourcecleanup.apiextensions.k8s.io"];

const JOB_LABELS: &[&str] = &[
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
    "controller-uid",
    "job-name",
];

/// The annotations in which `autoscaling/v1` stores part of the status.
const AUTOSCALER_STATUS: &[&str] = &[
    "autoscaling.alpha.kubernetes.io/conditions",
    "autoscaling.alpha.kubernetes.io/current-metrics",
];

/// The URL paths in these webhook configurations are secret: a client that knows a path can
/// impersonate the API server.
const SECRET_WEBHOOKS: [&str; 2] = ["palisade-audit", "palisade-gate"];

/// Removes the server-owned fields of `object`. The parser has already removed `status` and
/// `managedFields`.
pub fn remove_fields(
    resource: &ResourceType,
    object: &mut Object,
    managed_fields: Option<&RawValue>,
) {
    let fields = &mut object.fields;
    let strip_annotations =
        |fields: &mut _, keys| strip_entries(fields, &["metadata", "annotations"], keys);
    strip_entries(fields, &["metadata"], METADATA_FIELDS);
    strip_annotations(fields, &[LAST_APPLIED]);
    if object.is_deleting {
        strip_entries(fields, &["metadata", "finalizers"], DELETION_FINALIZERS);
    }
    match (resource.group.as_str(), resource.plural.as_str()) {
        ("", "namespaces") => strip_entries(fields, &["spec", "finalizers"], &["kubernetes"]),
        ("", "services") if !has_explicit_cluster_ip(fields, managed_fields) => {
            strip_entries(fields, &["spec"], &["clusterIP", "clusterIPs"]);
        }
        ("admissionregistration.k8s.io", "validatingwebhookconfigurations")
            if SECRET_WEBHOOKS.contains(&object.name.as_str()) =>
        {
            remove_webhook_paths(fields)
        }
        ("apps", "daemonsets") => {
            strip_annotations(fields, &["deprecated.daemonset.template.generation"])
        }
        ("apps", "deployments") => {
            strip_annotations(fields, &["deployment.kubernetes.io/revision"])
        }
        ("autoscaling", "horizontalpodautoscalers") => strip_annotations(fields, AUTOSCALER_STATUS),
        ("batch", "jobs") if fields["spec"]["manualSelector"] != true => {
            strip_entries(fields, &["spec"], &["selector"]);
            strip_entries(fields, &["spec", "template", "metadata", "labels"], JOB_LABELS);
            strip_entries(fields, &["metadata", "labels"], JOB_LABELS);
        }
        _ => {}
    }
}

/// Removes `names` from the mapping or list at `path`, and then the collections on `path` that are
/// empty.
fn strip_entries(value: &mut Value, path: &[&str], names: &[&str]) {
    match (value, path) {
        (Value::Object(fields), []) => fields.retain(|key, _| !names.contains(&key.as_str())),
        (Value::Array(items), []) => items.retain(|item| !names.iter().any(|name| item == name)),
        (Value::Object(fields), [key, rest @ ..]) => {
            let Some(inner) = fields.get_mut(*key) else { return };
            strip_entries(inner, rest, names);
            if inner.as_object().is_some_and(|fields| fields.is_empty())
                || inner.as_array().is_some_and(Vec::is_empty)
            {
                fields.remove(*key);
            }
        }
        _ => {}
    }
}

/// Whether the Service is headless or a client set its cluster IP. An allocated IP has no field
/// manager.
fn has_explicit_cluster_ip(service: &Value, managed_fields: Option<&RawValue>) -> bool {
    let manages_address = |manager: &Value| {
        let spec = &manager["fieldsV1"]["f:spec"];
        spec.get("f:clusterIP").or(spec.get("f:clusterIPs")).is_some()
    };
    service["spec"]["clusterIP"] == "None"
        || managed_fields
            .and_then(|json| serde_json::from_str::<Vec<Value>>(json.get()).ok())
            .is_some_and(|managers| managers.iter().any(manages_address))
}

/// Removes the webhooks' URL paths, and the annotations, in which some tools store a possibly
/// compressed copy of the object.
fn remove_webhook_paths(configuration: &mut Value) {
    strip_entries(configuration, &["metadata"], &["annotations"]);
    let webhooks = configuration.get_mut("webhooks").and_then(Value::as_array_mut);
    for webhook in webhooks.into_iter().flatten() {
        strip_entries(webhook, &["clientConfig", "service"], &["path"]);
    }
    configuration.as_object_mut().into_iter().for_each(insert_apply_guard);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{build_resource, parse_object};

    /// Returns the fields that remain after parsing `fields`, except `apiVersion`, `kind` and the
    /// name.
    fn get_retained_fields(path: &str, mut fields: Value) -> Value {
        fields["metadata"]["name"] = "a".into();
        let mut retained = parse_object(&build_resource(path, "Kind"), &fields).fields;
        strip_entries(&mut retained, &[], &["apiVersion", "kind"]);
        strip_entries(&mut retained, &["metadata"], &["name"]);
        retained
    }

    #[test]
    fn removes_server_owned_metadata_and_status() {
        let mut metadata = Value::from_iter(METADATA_FIELDS.iter().map(|key| (*key, "1")));
        metadata["managedFields"] = json!([{"manager": "kubectl"}]);
        metadata["annotations"] =
            json!({LAST_APPLIED: "{}", "deployment.kubernetes.io/revision": "2"});
        let deployment = json!({"metadata": metadata, "status": {"replicas": 1}});
        assert_eq!(get_retained_fields("apps/v1/deployments", deployment), json!({}));
    }

    #[test]
    fn retains_empty_fields_and_fields_with_server_owned_names() {
        for (path, fields) in [
            (
                "networking.k8s.io/v1/networkpolicies",
                json!({"spec": {"egress": [{}], "podSelector": {}}}),
            ),
            (
                "storage.k8s.io/v1/storageclasses",
                json!({"provisioner": "a", "parameters": {"uid": "1"}}),
            ),
            ("a.test/v1/services", json!({"spec": {"clusterIP": "10.0.0.1", "status": null}})),
            ("v1/services", json!({"spec": {"clusterIP": "None", "clusterIPs": ["None"]}})),
        ] {
            assert_eq!(get_retained_fields(path, fields.clone()), fields);
        }
    }

    #[test]
    fn retains_cluster_ip_only_if_set_by_client() {
        let spec =
            json!({"clusterIP": "10.0.0.9", "clusterIPs": ["10.0.0.9"], "type": "ClusterIP"});
        let parse_with_managed_field = |field: &str| {
            let managers = json!([{"fieldsV1": {"f:spec": {field: {}}}}]);
            get_retained_fields(
                "v1/services",
                json!({"metadata": {"managedFields": managers}, "spec": spec}),
            )
        };
        assert_eq!(parse_with_managed_field("f:clusterIP")["spec"], spec);
        assert_eq!(parse_with_managed_field("f:type")["spec"], json!({"type": "ClusterIP"}));
    }

    #[test]
    fn retains_job_selector_only_if_manual() {
        let build_job = |manual: bool| {
            let metadata = json!({"labels": {"controller-uid": "u", "job-name": "a"}});
            let template = json!({"metadata": metadata, "spec": {}});
            let spec = json!({"manualSelector": manual, "selector": {}, "template": template});
            json!({"metadata": metadata, "spec": spec})
        };
        assert_eq!(get_retained_fields("batch/v1/jobs", build_job(true)), build_job(true));
        let stripped = json!({"spec": {"manualSelector": false, "template": {"spec": {}}}});
        assert_eq!(get_retained_fields("batch/v1/jobs", build_job(false)), stripped);
    }

    #[test]
    fn starting_deletion_does_not_change_file() {
        let active = json!({"metadata": {"finalizers": ["a.test/hold"]}});
        let finalizers = ["a.test/hold", "foregroundDeletion"];
        let terminating =
            json!({"metadata": {"finalizers": finalizers, "deletionTimestamp": "now"}});
        assert_eq!(get_retained_fields("v1/pods", terminating), active);
        let user_finalizer = json!({"metadata": {"finalizers": ["orphan"]}});
        assert_eq!(get_retained_fields("v1/pods", user_finalizer.clone()), user_finalizer);
    }

    #[test]
    fn removes_paths_only_from_palisade_webhooks() {
        let path = "admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
        let count_path_occurrences = |name| {
            let metadata = json!({"name": name, "annotations": {"copy": "/r4nd0m"}});
            let webhook = json!({"clientConfig": {"service": {"name": "a", "path": "/r4nd0m"}}});
            let fields = json!({"metadata": metadata, "webhooks": [webhook, webhook]});
            parse_object(&build_resource(path, "Kind"), &fields)
                .fields
                .to_string()
                .matches("r4nd0m")
                .count()
        };
        assert_eq!(
            ["palisade-audit", "palisade-gate", "other"].map(count_path_occurrences),
            [0, 0, 3]
        );

        let has_apply_guard = |name| {
            let fields = json!({"metadata": {"name": name}});
            parse_object(&build_resource(path, "Kind"), &fields)
                .get_field("/metadata/generation")
                .is_some()
        };
        assert_eq!(["palisade-gate", "other"].map(has_apply_guard), [true, false]);
    }
}
