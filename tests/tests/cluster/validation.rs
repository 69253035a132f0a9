//! An invalid object is rejected with its field name, and a stored invalid object affects no other.

use palisade_tests::{
    Namespace, Node, Verdict, get_condition, installation::Cleanup, kubectl, manifest::*,
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs a cluster"]
fn invalid_object_is_rejected_with_field_name() {
    let ns = Namespace::new("validation", Node::Host);
    let build_with_executables = |executables: Value| {
        let containers = json!({APP: {"rules": {"executables": executables}}});
        build_resource(
            "WorkloadPolicy",
            "p",
            json!({"mode": "protect", "rulesByContainer": containers}),
        )
    };
    let field_prefix = "spec.rulesByContainer.app.rules.executables";
    let cases = [
        (build_policy("p", "protect", &[SLEEP, "bin/sh"]), format!("{field_prefix}.allowed[1]")),
        (build_policy("p", "protect", &["/a\0"]), format!("{field_prefix}.allowed[0]")),
        (build_policy("p", "enforce", &[]), "spec.mode".into()),
        (build_policy(&"p".repeat(64), "protect", &[]), "metadata.name".into()),
        (build_with_executables(json!({"alowed": [SLEEP]})), format!("{field_prefix}.alowed")),
        (
            build_with_executables(json!({"imagePolicyRef": "absent"})),
            format!("{field_prefix}.imagePolicyRef"),
        ),
        (
            build_with_executables(json!({"imagePolicyRef": "i", "allowed": [ID]})),
            "cannot be combined with".into(),
        ),
        (
            build_resource("WorkloadPolicy", "p", json!({"mode": "protect", "rules": {}})),
            "spec.rules".into(),
        ),
        (
            build_resource("WorkloadPolicyTuning", "p", json!({"tolerate": {APP: ["id"]}})),
            "spec.tolerate.app[0]".into(),
        ),
        (
            build_resource("WorkloadPolicyProposal", "p", json!({"selector": {}})),
            "spec.selector".into(),
        ),
        (
            build_resource("ImagePolicy", "p", json!({"rules": {"executable": {}}})),
            "spec.rules.executable".into(),
        ),
        (
            build_resource("ContainerPolicy", "p", json!({"match": {}, "rules": {}})),
            "spec.match".into(),
        ),
    ];
    // With `--validate=false`, the API server would silently prune an unknown field.
    let create = |object| ns.kubectl("create --validate=false --dry-run=server -f -").input(object);
    for (object, field) in cases {
        create(object).expect_failure(&field);
    }
    create(build_policy("p", "protect", &["//usr/bin/é b"])).expect_success();

    ns.apply(&build_policy("p", "protect", &[]));
    let update = |object| ns.kubectl("apply -f -").input(object);
    update(build_with_executables(json!({"imagePolicyRef": "absent"})))
        .expect_failure("there is no ImagePolicy");
    update(build_with_executables(json!({"alowed": []}))).expect_failure("alowed");
}

#[test]
#[ignore = "needs a cluster"]
fn stored_invalid_object_does_not_affect_other_objects() {
    let ns = Namespace::new("bad", Node::Host);
    // The webhook exempts the controller, so this simulates an object stored before the webhook
    // existed.
    let mut invalid = build_policy("bad", "protect", &[]);
    invalid["spec"]["rulesByContainers"] = json!({});
    let controller = "system:serviceaccount:palisade-system:palisade-runtime";
    ns.kubectl("create -f - --as").arg(controller).input(invalid).expect_success();
    let invalid = ns.wait_for_condition("wp/bad", "Ready", "False");
    assert!(
        get_condition(&invalid, "Ready")["message"].to_string().contains("spec.rulesByContainers")
    );

    // A namespace in which no proposal can be written does not block other objects either.
    ns.kubectl("create quota none --hard=count/workloadpolicyproposals.security.rancher.io=0")
        .expect_success();
    ns.apply(&ns.build_workload("Pod", "unwritable", build_sleep_pod_spec()));
    ns.apply(&build_policy("good", "protect", &[SLEEP]));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "good", build_sleep_pod_spec()), "good"));
    ns.wait_for_pod("unwritable");
    assert_eq!(ns.exec(&ns.wait_for_pod("good"), ID), Verdict::Blocked);
    ns.wait_for_violations("good", 1);

    assert!(!ns.exists("wpp/pods-unwritable"));
    ns.kubectl("delete quota none").expect_success();
    ns.wait_until_learned("pods-unwritable", APP, &[SLEEP]);
}

#[test]
#[ignore = "needs a cluster"]
fn example_manifests_are_accepted() {
    let ns = Namespace::new("shapes", Node::Host);
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/examples/runtime");
    let _delete = Cleanup::on_drop(move || {
        kubectl("delete --wait=false --ignore-not-found -f").arg(examples).output();
    });
    ns.kubectl("apply -f").arg(examples).expect_success();
    ns.wait_for_condition("wp/postgres-policy", "Ready", "True");
    let adopted = ns.wait_for_object("wpt/postgres-policy", |tuning| {
        tuning["metadata"]["ownerReferences"].is_array()
    });
    assert_eq!(adopted["spec"]["tolerate"]["postgres"], json!(["/usr/bin/wget"]));

    ns.apply(&json!({
        "apiVersion": "security.rancher.io/v1alpha1",
        "kind": "WorkloadPolicyTuning",
        "metadata": {"name": "no-spec"},
    }));
}
