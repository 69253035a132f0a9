//! Builders of manifests, as JSON values that a test can modify.

use palisade_api::names::POLICY_LABEL;
use serde_json::{Value, json};

/// The test image whose programs are BusyBox applets.
pub const BUSYBOX: &str = "palisade.test/busybox:1";
/// The test image with a minimal Debian userland.
pub const DEBIAN: &str = "palisade.test/debian:1";

/// The path of `date` in both test images.
pub const DATE: &str = "/usr/bin/date";
/// The path of `id` in both test images.
pub const ID: &str = "/usr/bin/id";
/// The path of `sleep` in both test images.
pub const SLEEP: &str = "/usr/bin/sleep";
/// The path of `uname` in both test images.
pub const UNAME: &str = "/usr/bin/uname";

/// The name of the container in [`build_sleep_pod_spec`] and [`build_policy`].
pub const APP: &str = "app";

/// Builds a container that runs `command` in `image`.
pub fn build_container(name: &str, image: &str, command: &[&str]) -> Value {
    json!({"name": name, "image": image, "command": command})
}

/// Builds a pod spec whose only container runs `command` in the Debian image.
pub fn build_pod_spec(command: &[&str]) -> Value {
    json!({"containers": [build_container(APP, DEBIAN, command)]})
}

/// Builds a pod spec whose only container runs [`SLEEP`] indefinitely.
pub fn build_sleep_pod_spec() -> Value {
    build_pod_spec(&[SLEEP, "infinity"])
}

/// Builds a ConfigMap with `data`.
pub fn build_config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

/// Builds a `v1` List, which sends `items` in one kubectl call.
pub fn build_list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Value::from_iter(items)})
}

/// Builds the CRD of a namespaced kind that accepts any field. `versions[0]` is the storage
/// version.
pub fn build_crd(group: &str, kind: &str, versions: &[&str]) -> Value {
    let plural = kind.to_lowercase() + "s";
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let build_version = |(index, name): (usize, &&str)| json!({"name": name, "served": true, "storage": index == 0, "schema": {"openAPIV3Schema": schema}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": versions.iter().enumerate().map(build_version).collect::<Value>(),
        },
    })
}

/// Builds an object of a kind in the `security.rancher.io` API group.
pub fn build_resource(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "security.rancher.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Builds container rules that allow the executables in `allowed`.
pub fn build_rules(allowed: &[&str]) -> Value {
    json!({"executables": {"allowed": allowed}})
}

/// Builds a WorkloadPolicy with rules for the container [`APP`].
pub fn build_policy(name: &str, mode: &str, allowed: &[&str]) -> Value {
    let spec = json!({"mode": mode, "rulesByContainer": {APP: {"rules": build_rules(allowed)}}});
    build_resource("WorkloadPolicy", name, spec)
}

/// Adds the label that binds `policy` to `object`, which may be a pod template.
pub fn with_policy_label(mut object: Value, policy: &str) -> Value {
    object["metadata"]["labels"][POLICY_LABEL] = policy.into();
    object
}

/// Adds the label that binds `policy` to the pod template of `workload`.
pub fn with_template_policy_label(mut workload: Value, policy: &str) -> Value {
    workload["spec"]["template"] = with_policy_label(workload["spec"]["template"].take(), policy);
    workload
}

/// Builds a workload of any built-in kind, or a bare pod. Its pods have the label `app=APP_LABEL`.
pub(crate) fn build_workload(kind: &str, name: &str, app_label: &str, mut pod: Value) -> Value {
    let labels = json!({"app": app_label});
    if matches!(kind, "Job" | "CronJob") {
        pod["restartPolicy"] = "Never".into();
    }
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let (api_version, spec) = match kind {
        "Pod" => ("v1", pod),
        "Job" => ("batch/v1", json!({"template": template})),
        "CronJob" => {
            let job = json!({"spec": {"template": template}});
            ("batch/v1", json!({"schedule": "0 0 1 1 *", "suspend": true, "jobTemplate": job}))
        }
        _ => ("apps/v1", json!({"selector": {"matchLabels": labels}, "template": template})),
    };
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec})
}
