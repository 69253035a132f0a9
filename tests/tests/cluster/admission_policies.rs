//! Requests that admission denies: deleting a policy in use, and loosening a policy without the
//! RBAC permission.

use palisade_api::names::POLICY_LABEL;
use palisade_tests::{CommandBuilder, Namespace, Node, kubectl, manifest::*};
use serde_json::{Value, json};

const PERMISSION_ERROR: &str = "requires permission to update WorkloadPolicy";

#[test]
#[ignore = "needs a cluster"]
fn policy_in_use_cannot_be_deleted() {
    let ns = Namespace::new("in-use", Node::Host);
    ns.apply(&build_policy("web", "protect", &[SLEEP]));
    ns.apply(&with_policy_label(ns.build_idle_deployment("outer"), "web"));
    ns.apply(&with_template_policy_label(ns.build_idle_deployment("inner"), "web"));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "live", build_sleep_pod_spec()), "web"));
    let mut finished = build_pod_spec(&[SLEEP, "0"]);
    finished["restartPolicy"] = "Never".into();
    ns.apply(&with_policy_label(ns.build_workload("Pod", "finished", finished), "web"));
    ns.wait_for_object("pod/finished", |pod| pod["status"]["phase"] == "Succeeded");

    let users = ["Deployment/inner", "Deployment/outer", "Pod/live"];
    ns.wait_for_object("wp/web", |policy| policy["status"]["usedBy"] == json!(users));
    ns.kubectl("delete wp/web")
        .expect_failure(&format!("in use by {}. Remove the label", users.join(", ")));

    // The old ReplicaSet of `inner` keeps the label, and so does the finished pod.
    ns.apply(&ns.build_idle_deployment("inner"));
    ns.unbind("deployment/outer");
    ns.unbind("pod/live");
    ns.wait_for_object("wp/web", |policy| policy["status"]["usedBy"].is_null());
    ns.kubectl("delete wp/web").expect_success();
}

#[test]
#[ignore = "needs a cluster"]
fn namespace_with_bound_pods_can_be_deleted() {
    let ns = Namespace::new("doomed", Node::Host);
    ns.apply(&build_policy("web", "protect", &[SLEEP]));
    ns.apply(&with_policy_label(
        ns.build_workload("Deployment", "web", build_sleep_pod_spec()),
        "web",
    ));
    ns.wait_for_pod("web");
    ns.wait_until_enforced("web", 1);
    kubectl("delete --timeout=2m namespace").arg(&ns.name).expect_success();
}

#[test]
#[ignore = "needs a cluster"]
fn edit_role_cannot_loosen_policy_or_unbind() {
    let ns = Namespace::new("permissions", Node::Host);
    ns.kubectl("create rolebinding edit --clusterrole=edit --user=developer --user=officer")
        .expect_success();
    ns.kubectl("create rolebinding policies --clusterrole=palisade-policy-editor --user=officer")
        .expect_success();
    ns.apply(&build_policy("strict", "protect", &[SLEEP]));
    ns.apply(&build_resource("WorkloadPolicyProposal", "draft", json!({})));
    ns.apply(&with_policy_label(ns.build_idle_deployment("outer"), "strict"));
    ns.apply(&with_template_policy_label(ns.build_idle_deployment("inner"), "strict"));
    ns.apply(&with_policy_label(
        ns.build_workload("CronJob", "cron", build_sleep_pod_spec()),
        "strict",
    ));
    ns.apply(&ns.build_idle_deployment("unbound"));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "own", build_sleep_pod_spec()), "strict"));
    ns.apply(&ns.build_workload("Pod", "plain", build_sleep_pod_spec()));
    ns.wait_for_object("wpt/strict", |_| true);
    let dry_run_as = |user: &str, args: &str| -> CommandBuilder {
        ns.kubectl(args).arg("--dry-run=server").arg(format!("--as={user}"))
    };
    ns.kubectl("get wp,wpp,wpt --as=developer").expect_success();

    let format_patch_args =
        |object: &str, patch: Value| format!("patch {object} --type=merge --patch={patch}");
    let build_template_patch = |label: Value| json!({"spec": {"template": {"metadata": {"labels": {POLICY_LABEL: label}}}}});
    let forbidden = "cannot patch resource";
    for (args, expected_error) in [
        (format_patch_args("wp/strict", json!({"spec": {"mode": "monitor"}})), forbidden),
        (format_patch_args("wpt/strict", json!({"spec": {"tolerate": {APP: [ID]}}})), forbidden),
        ("label wpp/draft security.rancher.io/promote=monitor".to_owned(), forbidden),
        (format!("label deployment/outer {POLICY_LABEL}-"), PERMISSION_ERROR),
        (format!("label --overwrite deployment/outer {POLICY_LABEL}=lax"), PERMISSION_ERROR),
        (format!("label pod/own {POLICY_LABEL}-"), PERMISSION_ERROR),
        (format!("label pod/plain {POLICY_LABEL}=lax"), PERMISSION_ERROR),
        (
            format_patch_args("deployment/inner", build_template_patch(Value::Null)),
            PERMISSION_ERROR,
        ),
        (
            format_patch_args("deployment/outer", build_template_patch("lax".into())),
            PERMISSION_ERROR,
        ),
        (
            format_patch_args(
                "cronjob/cron",
                json!({"spec": {"jobTemplate": build_template_patch("lax".into())}}),
            ),
            PERMISSION_ERROR,
        ),
    ] {
        dry_run_as("developer", &args).expect_failure(expected_error);
        dry_run_as("officer", &args).expect_success();
    }
    for kind in ["WorkloadPolicy", "WorkloadPolicyTuning", "ImagePolicy", "ContainerPolicy"] {
        let create =
            dry_run_as("developer", "create -f -").input(build_resource(kind, "lax", json!({})));
        create.expect_failure("cannot create resource");
    }
    for args in [
        format!("label deployment/unbound {POLICY_LABEL}=strict"),
        "label pod/own team=shop".to_owned(),
        "set image deployment/inner app=other".to_owned(),
    ] {
        dry_run_as("developer", &args).expect_success();
    }
}
