//! The pods and policies that the cluster benchmarks run.

use anyhow::{Result, ensure};
use palisade_tests::BlockingApi;
use serde_json::{Value, json};
use xtask::cluster::Kubectl;
use xtask::wait;

use crate::policy::{build_policy, build_typical_allow_list};

pub const POLICIES: &str = "workloadpolicies";

const POD_COUNT: usize = 20;
const CONTAINER_NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// The number of containers that [`start_benchmark_pods`] starts.
pub const CONTAINER_COUNT: usize = POD_COUNT * CONTAINER_NAMES.len();

/// Applies `object`, of the resource type `resource`, in the default namespace.
pub fn apply_object(api: &BlockingApi, resource: &str, object: &Value) -> Result<()> {
    let version = object["apiVersion"].as_str().unwrap_or_default();
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    let root = if version == "v1" { "api" } else { "apis" };
    let path = format!("/{root}/{version}/namespaces/default/{resource}/{name}?fieldManager=bench");
    api.send("APPLY", &path, object).map(drop)
}

/// Starts a pod of sleeping containers, and returns the container IDs once the pod is Ready.
///
/// If `allowed` is set, the pod is bound to a policy called `name`, which is enforced on return.
pub fn start_pod(
    kubectl: &Kubectl,
    api: &BlockingApi,
    name: &str,
    containers: &[&str],
    allowed: Option<&[String]>,
) -> Result<Vec<String>> {
    let mut labels = json!({});
    if let Some(allowed) = allowed {
        apply_object(api, POLICIES, &build_policy(name, containers, allowed))?;
        labels["security.rancher.io/policy"] = name.into();
    }
    let container = |name| json!({"name": name, "image": "palisade.test/debian:1", "command": ["sleep", "infinity"]});
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "containers": containers.iter().map(container).collect::<Value>(),
        },
    });
    apply_object(api, "pods", &pod)?;
    // `kubectl wait` uses a watch. Polling would compete for CPU with the timed container starts.
    kubectl.run(&["wait", "--for=condition=Ready", "--timeout=2m", "pod", name])?;
    if allowed.is_some() {
        kubectl.run(&["wait", "--for=condition=Enforced", "--timeout=2m", POLICIES, name])?;
    }
    let ids =
        kubectl.query_jsonpath(&["pod", name], "{.status.containerStatuses[*].containerID}")?;
    Ok(ids.replace("containerd://", "").split(' ').map(str::to_owned).collect())
}

/// Starts 100 containers, one at a time, and returns their IDs.
pub fn start_benchmark_pods(
    kubectl: &Kubectl,
    api: &BlockingApi,
    is_protected: bool,
) -> Result<Vec<String>> {
    eprintln!("Starting 100 {} containers", if is_protected { "protected" } else { "unprotected" });
    let allowed = is_protected.then(build_typical_allow_list);
    let mut ids = Vec::new();
    for pod in 0..POD_COUNT {
        let name = format!("workload-{pod}");
        ids.extend(start_pod(kubectl, api, &name, &CONTAINER_NAMES, allowed.as_deref())?);
    }
    Ok(ids)
}

pub fn delete_all_pods(kubectl: &Kubectl) -> Result<()> {
    kubectl.run(&["delete", "pods", "--all", "--timeout=2m"])
}

/// Creates policies until `count` exist, and waits until all are Ready.
pub fn create_policies_up_to(kubectl: &Kubectl, api: &BlockingApi, count: usize) -> Result<()> {
    let ready_template =
        r#"{range .items[*]}{.status.conditions[?(@.type=="Ready")].status}{"\n"}{end}"#;
    for index in kubectl.query_jsonpath(&[POLICIES], ready_template)?.lines().count()..count {
        // Every policy is distinct, so that the controller cannot deduplicate them in memory.
        let allowed: Vec<_> =
            (0..20).map(|tool| format!("/opt/app-{index}/bin/tool-{tool}")).collect();
        apply_object(api, POLICIES, &build_policy(&format!("app-{index}"), &["main"], &allowed))?;
    }
    wait::wait_until("every policy to be Ready", 300, || {
        let ready_count = kubectl
            .query_jsonpath(&[POLICIES], ready_template)?
            .lines()
            .filter(|status| *status == "True")
            .count();
        ensure!(ready_count == count, "{ready_count} of {count} policies are Ready");
        Ok(())
    })
}
