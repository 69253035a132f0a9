//! A policy that is Ready can be evaluated and matches the kinds that it lists.

use palisade_tests::{
    Node,
    gate::{apply_and_wait_ready, build_cluster_policy, build_deny_rule, build_echo_rule},
    installation::{Cleanup, NAMESPACE, system_kubectl},
    manifest::build_crd,
};

use super::*;

#[test]
#[ignore = "needs a cluster"]
fn scale_rule_matches_a_kind_with_an_irregular_plural() {
    let mut ns = Namespace::new("plural", Node::Host);
    let group = format!("{}.palisade.test", ns.name);
    let mut definition = build_crd(&group, "Mouse", &["v1"]);
    definition["metadata"]["name"] = format!("mice.{group}").into();
    definition["spec"]["names"]["plural"] = "mice".into();
    definition["spec"]["versions"][0]["subresources"] = json!({"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}});
    ns.apply_cluster_wide(&definition);
    let mouse = json!({"apiVersion": format!("{group}/v1"), "kind": "Mouse", "metadata": {"name": "a"}, "spec": {"replicas": 1}});
    palisade_tests::wait_until("the kind to be served", || {
        ns.kubectl("apply -f -").input(&mouse).try_run()
    });

    let changes = json!({
        "match": {"resources": {"operations": ["UPDATE"]}},
        "validate": {"deny": {"conditions": [{"key": "{{ request.object.spec.replicas }}", "operator": "GreaterThan", "value": 3}]}},
    });
    let policy = build_cluster_policy(
        &ns,
        "scale",
        [merge_json(build_deny_rule(&ns, "limit", "Mouse/scale"), changes)],
    );
    apply_and_wait_ready(&mut ns, &policy);
    ns.kubectl("scale --replicas=4")
        .arg(format!("mice.{group}/a"))
        .expect_failure("rule limit: no");
    ns.kubectl("scale --replicas=3").arg(format!("mice.{group}/a")).expect_success();
}

#[test]
#[ignore = "needs a cluster"]
fn policy_is_ready_only_while_the_reader_may_read_its_literal_paths() {
    let mut ns = Namespace::new("permissions", Node::Host);
    let name = ns.name.clone();
    let call = json!({"urlPath": format!("/apis/apps/v1/namespaces/{name}/deployments?labelSelector=a={{{{request.name}}}}"), "jmesPath": "kind"});
    let mut entry = build_echo_rule(&ns, "entry", json!({}));
    entry["context"] =
        json!([{"name": "reply", "configMap": {"name": "limits", "namespace": name}}]);
    let policy = build_cluster_policy(&ns, "reads", [build_echo_rule(&ns, "path", call), entry]);
    ns.apply_cluster_wide(&policy);
    let message = wait_for_ready_reason(&ns, &policy, "PermissionDenied");
    for expected in ["list deployments.apps", "get configmaps named limits"] {
        assert!(message.contains(&format!("{expected} in namespace {name}")), "{message}");
    }
    trigger_rule(&ns, "path").expect_failure("status 403");

    ns.kubectl("create role reader --verb=get,list --resource=deployments.apps,configmaps")
        .expect_success();
    let account = format!("--serviceaccount={NAMESPACE}:palisade-gate-reader");
    ns.kubectl("create rolebinding reader --role=reader").arg(account).expect_success();
    wait_for_ready_reason(&ns, &policy, "InForce");
    assert_eq!(get_echoed_reply(trigger_rule(&ns, "path")), "DeploymentList");

    ns.kubectl("delete rolebinding reader").expect_success();
    wait_for_ready_reason(&ns, &policy, "PermissionDenied");
}

/// Simulates a lagging replica by registering a webhook with a revision that no replica has.
#[test]
#[ignore = "needs a cluster"]
fn serial_lagging_replica_leaves_the_verdict_to_the_failure_policy() {
    let [mut closed, mut open] =
        ["lag-closed", "lag-open"].map(|name| Namespace::new(name, Node::Host));
    let named = json!({"match": {"resources": {"names": ["denied"]}}});
    for (ns, failure_policy) in [(&mut closed, "Fail"), (&mut open, "Ignore")] {
        let policy = build_cluster_policy(
            ns,
            "lag",
            [merge_json(build_deny_rule(ns, "known", "ConfigMap"), named.clone())],
        );
        apply_and_wait_ready(
            ns,
            &merge_json(policy, json!({"spec": {"failurePolicy": failure_policy}})),
        );
        trigger_rule(ns, "other").expect_success();
    }

    // The test edits a copy, because the leader would revert an edit of the original.
    let mut copy =
        system_kubectl("get validatingwebhookconfiguration palisade-gate").json().unwrap();
    copy["metadata"] = json!({"name": closed.name});
    let current_path = get_review_path();
    let (prefix, _) = current_path.rsplit_once('/').unwrap();
    let webhooks = copy["webhooks"].as_array_mut().unwrap();
    webhooks.retain(|webhook| {
        webhook["clientConfig"]["service"]["path"].as_str().unwrap().starts_with("/review/")
    });
    for webhook in webhooks {
        webhook["clientConfig"]["service"]["path"] = format!("{prefix}/{}", u64::MAX).into();
    }
    system_kubectl("create -f -").input(copy).expect_success();
    let copy_name = closed.name.clone();
    let _remove = Cleanup::on_drop(move || {
        drop(
            system_kubectl("delete validatingwebhookconfiguration").arg(copy_name).expect_success(),
        )
    });

    wait_for_denial(
        || trigger_rule(&closed, "other"),
        "has not received the ClusterPolicies of revision",
    );
    assert!(!trigger_rule(&closed, "other").output().stderr.contains(prefix));
    trigger_rule(&open, "other").expect_success();
    trigger_rule(&open, "denied").expect_failure("rule known: no");
}
