//! `kubectl palisade prune-webhooks`.

use palisade_tests::{
    Node,
    gate::{apply_and_wait_ready, build_cluster_policy, build_deny_rule},
    kubectl, wait_until,
};

use super::{outages::stop_gate, *};

const GATE_DOWN: &str = "failed calling webhook";

#[test]
#[ignore = "needs a cluster"]
fn long_serial_pruning_unblocks_only_deleted_policies_until_the_gate_returns() {
    let [mut deleted, mut kept] = ["deleted", "kept"].map(|name| Namespace::new(name, Node::Host));
    // One webhook serves both policies.
    for ns in [&mut deleted, &mut kept] {
        let policy = build_cluster_policy(ns, "all", [build_deny_rule(ns, "all", "ConfigMap")]);
        apply_and_wait_ready(ns, &policy);
    }
    let create = |ns| dry_run(ns, &build_config_map("c", json!({})));
    let prune = |flags| kubectl("palisade prune-webhooks").args(flags);
    let get_webhooks = || {
        kubectl("get validatingwebhookconfiguration palisade-gate -o jsonpath={.webhooks}")
            .expect_success()
    };

    let stopped_gate = stop_gate();
    assert!(prune("").expect_success().contains("palisade-gate unchanged"));
    kubectl("delete clusterpolicy").arg(format!("{}-all", deleted.name)).expect_success();
    create(&deleted).expect_failure(GATE_DOWN);
    let webhooks = get_webhooks();
    assert!(prune("--dry-run=server").expect_success().contains("pruned (dry run)"));
    prune("--all").expect_failure("nothing was changed");
    prune("--as=nobody").expect_failure("forbidden");
    assert_eq!(get_webhooks(), webhooks);

    let output = prune("").expect_success();
    assert!(output.contains(&kept.name) && !output.contains(&deleted.name), "{output}");
    wait_until("the deleted policy to be unregistered", || create(&deleted).try_run());
    create(&kept).expect_failure(GATE_DOWN);
    prune("--all --yes").expect_success();
    wait_until("every policy to be unregistered", || create(&kept).try_run());

    drop(stopped_gate);
    wait_for_denial(|| create(&kept), "rule all: no");
    create(&deleted).expect_success();
}
