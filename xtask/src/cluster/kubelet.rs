//! Joins a node to the cluster.

use anyhow::{Result, ensure};

use super::kubectl::Kubectl;
use super::node::CONFIG_DIR;
use super::shell::NodeShell;
use crate::wait;

/// Starts kubelet and kube-proxy, and waits until the node is Ready with its current boot ID.
pub fn join_node(shell: &NodeShell, kubectl: &Kubectl) -> Result<()> {
    let node = shell.node;
    let start_daemon = |name, flags: &str| {
        let common_flags =
            format!("--kubeconfig={CONFIG_DIR}/{name}.kubeconfig --hostname-override={node}");
        shell.start_daemon(name, common_flags.split(' ').chain(flags.split_whitespace()))
    };
    let kubelet_flags = format!("--config={CONFIG_DIR}/kubelet.json --node-ip={}", node.address());
    start_daemon("kubelet", &kubelet_flags)?;
    // The zero values stop kube-proxy from changing machine-wide settings.
    let proxy_flags = "--cluster-cidr=10.244.0.0/16 --iptables-min-sync-period=0 --oom-score-adj=0
                       --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0
                       --conntrack-tcp-timeout-close-wait=0";
    start_daemon("kube-proxy", proxy_flags)?;

    let expected = format!("{} KubeletReady", shell.read_boot_id()?);
    let state_template =
        r#"{.status.nodeInfo.bootID} {.status.conditions[?(@.type=="Ready")].reason}"#;
    wait::wait_until(&format!("node {node} to be Ready"), 240, || {
        let state = kubectl.query_jsonpath(&["node", &node.to_string()], state_template)?;
        ensure!(state == expected, "expected `{expected}`, got `{state}`");
        Ok(())
    })
}
