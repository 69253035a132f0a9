//! A policy that fills the node's allow-list table.

use anyhow::ensure;
use palisade_tests::{Agent, Namespace, Node, Verdict, get_condition, manifest::*, wait_until};
use serde_json::{Value, json};

const POD_COUNT: u32 = 60;

fn build_large_policy(entry_count: usize) -> Value {
    let paths = (1..entry_count).map(|index| format!("/opt/{index}")).chain([SLEEP.to_owned()]);
    let rules = json!({"executables": {"allowed": Value::from_iter(paths)}});
    json!({"mode": "monitor", "rulesByContainer": {APP: rules}})
}

/// Starts a protected pod, and asserts that its first start succeeded.
fn start_protected_pod(ns: &Namespace, name: &str) {
    ns.apply(&with_policy_label(ns.build_workload("Pod", name, build_sleep_pod_spec()), "small"));
    assert_eq!(ns.exec(&ns.wait_for_pod(name), ID), Verdict::Blocked);
    let pod = ns.get(&format!("pod/{name}")).unwrap();
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0, "{}", pod["status"]);
}

#[test]
#[ignore = "needs a cluster"]
fn long_serial_full_table_affects_only_the_policy_that_filled_it() {
    let [large, small] = ["large", "small"].map(|name| Namespace::new(name, Node::Host));
    large.apply(&build_resource("WorkloadPolicy", "large", build_large_policy(1)));
    for ns in [&large, &small] {
        ns.apply(&build_policy("small", "protect", &[SLEEP]));
    }
    let mut deployment = with_policy_label(
        large.build_workload("Deployment", "large", build_sleep_pod_spec()),
        "large",
    );
    deployment["spec"]["replicas"] = POD_COUNT.into();
    large.apply(&deployment);
    large.kubectl("rollout status --timeout=5m deployment/large").expect_success();
    large.wait_until_enforced("large", POD_COUNT);

    let patch = json!({"spec": build_large_policy(4096)});
    large
        .kubectl("patch wp/large --type=merge --patch-file=/dev/stdin")
        .input(patch)
        .expect_success();
    start_protected_pod(&small, "during-edit");
    let policy = large.wait_for_object("wp/large", |policy| {
        policy["status"]["observedGeneration"] == 2 && policy["status"]["nodesUpToDate"] == 1
    });
    let enforced = get_condition(&policy, "Enforced");
    let message = enforced["message"].as_str().unwrap();
    assert_eq!(enforced["status"], "False");
    assert!(message.contains("\"large\" exceeds its share"), "{message}");
    assert!(message.contains("largest policy on the node"), "{message}");

    start_protected_pod(&small, "after-edit");
    start_protected_pod(&large, "same-namespace");
    small.apply(&build_policy("small", "protect", &[SLEEP, ID]));
    small.wait_until_enforced("small", 2);
    assert_eq!(small.exec("after-edit", ID), Verdict::Ran);

    large.patch("wp/large", json!({"spec": build_large_policy(2)}));
    large.wait_until_enforced("large", POD_COUNT);
    large.kubectl("delete deployment/large").expect_success();
    wait_until("the containers to stop", || {
        ensure!(
            Agent(Node::Host).count_map_entries() < 1000,
            "the table still has the policy's entries"
        );
        large.kubectl("wait --for=delete --timeout=2m pods -l app=large").try_run()
    });
}
