//! The pod that runs `palisade-agent reset` on one node.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
    runtime::wait::await_condition,
};
use serde_json::json;
use tokio::time::timeout;

use crate::client::Cluster;

/// The only namespace in which every cluster admits a pod with a critical priority class.
pub const SYSTEM_NAMESPACE: &str = "kube-system";

/// The parents of Palisade's directories on a node. A mount point itself could not be removed.
const HOST_PATHS: [(&str, &str); 4] =
    [("bpf", "/sys/fs/bpf"), ("state", "/var/lib"), ("run", "/run"), ("opt", "/opt")];

/// The settings that the pods on all nodes share.
pub struct ResetPod<'a> {
    pub namespace: &'a str,
    pub image: &'a str,
    /// How long a pod may take from its creation to its exit.
    pub timeout: Duration,
}

impl ResetPod<'_> {
    /// Creates the pod on `node`, waits for its exit, and deletes it.
    pub async fn run(&self, cluster: &Cluster, node: &str) -> Result<()> {
        let api = Api::<Pod>::namespaced(cluster.client.clone(), self.namespace);
        let created = api.create(&PostParams::default(), &self.build_pod(node)?).await;
        let name = created.context("cannot create a pod")?.name_any();
        let has_exited = |pod: Option<&Pod>| {
            pod.is_none_or(|pod| matches!(get_phase(pod), "Succeeded" | "Failed"))
        };
        // The following read reports a timeout or a failed watch as the pod's current state.
        drop(timeout(self.timeout, await_condition(api.clone(), &name, has_exited)).await);
        let pod = api.get(&name).await;
        // Without a grace period, an unreachable node does not delay the deletion.
        let deleted = api.delete_opt(&name, &DeleteParams::default().grace_period(0)).await;
        deleted.with_context(|| format!("cannot delete pod {name}"))?;

        let pod = pod.with_context(|| format!("cannot read pod {name}"))?;
        let cause = get_failure_cause(&pod).unwrap_or("kubelet reported no cause").trim();
        match get_phase(&pod) {
            "Succeeded" => Ok(()),
            "Failed" => bail!("the pod failed: {cause}"),
            phase => bail!("the pod is {phase} after --timeout={:?}: {cause}", self.timeout),
        }
    }

    fn build_pod(&self, node: &str) -> Result<Pod> {
        let mounts = HOST_PATHS.map(|(name, path)| json!({"name": name, "mountPath": path}));
        let volumes =
            HOST_PATHS.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
        let container = json!({
            "name": "reset",
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["/palisade-agent", "reset"],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": mounts,
            "securityContext": {
                "runAsUser": 0,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]},
                "appArmorProfile": {"type": "Unconfined"},
                "seLinuxOptions": {"type": "spc_t"},
            },
        });
        let priority_class = (self.namespace == SYSTEM_NAMESPACE).then_some("system-node-critical");
        Ok(serde_json::from_value(json!({
            "metadata": {"generateName": "palisade-cleanup-"},
            "spec": {
                "nodeName": node,
                "tolerations": [{"operator": "Exists"}],
                "priorityClassName": priority_class,
                "restartPolicy": "Never",
                // The guard may be denying the start of the network plugin's pods.
                "hostNetwork": true,
                "automountServiceAccountToken": false,
                "containers": [container],
                "volumes": volumes,
            },
        }))?)
    }
}

fn get_phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

/// Returns kubelet's reason for rejecting the pod, or why its container waits or has exited.
fn get_failure_cause(pod: &Pod) -> Option<&str> {
    let status = pod.status.as_ref()?;
    status.message.as_deref().or_else(|| {
        let state = status.container_statuses.as_ref()?.first()?.state.as_ref()?;
        match &state.waiting {
            Some(waiting) => waiting.message.as_deref().or(waiting.reason.as_deref()),
            None => state.terminated.as_ref()?.message.as_deref(),
        }
    })
}
