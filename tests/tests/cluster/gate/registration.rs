//! Which requests reach the gate, and how a policy's status reports its registration.

use palisade_tests::{
    Node,
    gate::{apply_and_wait_ready, build_cluster_policy, build_deny_rule, wait_until_policy_ready},
    get_condition,
    installation::system_kubectl,
    kubectl,
    manifest::{build_crd, build_sleep_pod_spec},
};

use super::*;

#[test]
#[ignore = "needs a cluster"]
fn policy_edit_applies_to_first_request_after_ready() {
    let mut ns = Namespace::new("edits", Node::Host);
    for (number, kind) in
        ["ConfigMap", "ServiceAccount", "ConfigMap", "ConfigMap"].iter().enumerate()
    {
        let policy = build_cluster_policy(
            &ns,
            "edits",
            [build_deny_rule(&ns, &format!("edit-{number}"), kind)],
        );
        apply_and_wait_ready(&mut ns, &policy);
        for other in ["ConfigMap", "ServiceAccount"] {
            let create = ns.kubectl("create --dry-run=server").arg(other.to_lowercase()).arg("new");
            if other == *kind {
                create.expect_failure(&format!("rule edit-{number}: no"))
            } else {
                drop(create.expect_success())
            }
        }
    }
    let table = kubectl("get cpol").arg(format!("{}-edits", ns.name)).expect_success();
    assert!(["READY", "True", "Active"].iter().all(|text| table.contains(text)), "{table}");
}

#[test]
#[ignore = "needs a cluster"]
fn kind_is_registered_only_while_served_and_named_by_policy() {
    let mut ns = Namespace::new("kinds", Node::Host);
    let group = format!("{}.palisade.test", ns.name);
    let name = format!("{}-widgets", ns.name);
    let policy = build_cluster_policy(
        &ns,
        "widgets",
        [build_deny_rule(&ns, "all", &format!("{group}/v1/Widget"))],
    );
    ns.apply_cluster_wide(&policy);
    ns.wait_for_object(&format!("cpol/{name}"), |policy| {
        get_condition(policy, "Ready")["reason"] == "KindNotFound"
    });
    let is_registered = || {
        kubectl("get validatingwebhookconfiguration palisade-gate -o jsonpath={..apiGroups}")
            .expect_success()
            .contains(&group)
    };
    assert!(!is_registered());

    ns.apply_cluster_wide(&build_crd(&group, "Widget", &["v1"]));
    wait_until_policy_ready(&name);
    assert!(is_registered());
    let widget =
        json!({"apiVersion": format!("{group}/v1"), "kind": "Widget", "metadata": {"name": "w"}});
    let url = format!("/apis/{group}/v1/namespaces/{}/widgets", ns.name);
    let create = || kubectl("create -f - --raw").arg(&url).input(&widget);
    create().expect_failure("rule all: no");

    kubectl("delete cpol").arg(&name).expect_success();
    palisade_tests::wait_until("the kind to be unregistered", || {
        anyhow::ensure!(!is_registered(), "the group {group} is still registered");
        create().try_run()
    });
}

#[test]
#[ignore = "needs a cluster"]
fn requests_needed_for_cluster_recovery_are_exempt() {
    let mut ns = Namespace::new("exempt", Node::Host);
    let name = ns.name.clone();
    let mut all = build_deny_rule(&ns, "all", "ConfigMap");
    let resources = json!({"kinds": ["ConfigMap", "Lease", "Pod"], "names": [name], "namespaces": [name, "kube-system", "palisade-system"]});
    all["match"]["resources"] = resources;
    let policy = build_cluster_policy(&ns, "exempt", [all]);
    apply_and_wait_ready(&mut ns, &policy);

    let object = build_config_map(&name, json!({}));
    let create = "create --dry-run=server -f -";
    dry_run(&ns, &object).expect_failure("rule all: no");
    kubectl(create).args("--namespace kube-system").input(&object).expect_success();
    system_kubectl(create).input(&object).expect_success();
    dry_run(&ns, &object)
        .args("--as system:node:host --as-group system:nodes --as-group system:masters")
        .expect_success();
    dry_run(&ns, &json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}})).expect_success();
    let pod = ns.build_workload("Pod", &name, build_sleep_pod_spec());
    dry_run(&ns, &pod).expect_failure("rule all: no");
    let reader_account = "system:serviceaccount:palisade-system:palisade-gate-reader";
    dry_run(&ns, &pod).args("--as-group system:masters --as").arg(reader_account).expect_success();
}
