//! Only the API server gets a verdict, even if another caller knows the webhook's path.

use anyhow::ensure;
use palisade_tests::{
    Node,
    gate::{apply_and_wait_ready, build_cluster_policy, build_deny_rule, build_echo_rule},
    installation::{Cleanup, NAMESPACE, system_kubectl},
    manifest::{build_container, build_sleep_pod_spec},
    wait_until,
};

use super::{outages::wait_until_gate_ready, *};

const POST_REVIEW: &str = include_str!("../programs/post_review.py");
const VERDICT: &str = "rule all: no";
const REJECTION: &str = "only the API server may send admission reviews";

fn create_gated_namespace(prefix: &str) -> Namespace {
    let mut ns = Namespace::new(prefix, Node::Host);
    let policy = build_cluster_policy(&ns, "all", [build_deny_rule(&ns, "all", "ConfigMap")]);
    apply_and_wait_ready(&mut ns, &policy);
    ns
}

fn build_review(ns: &Namespace) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1",
        "kind": {"group": "", "version": "v1", "kind": "ConfigMap"},
        "resource": {"group": "", "version": "v1", "resource": "configmaps"},
        "namespace": ns.name,
        "operation": "CREATE",
        "userInfo": {"username": "someone"},
        "object": build_config_map("c", json!({})),
        "dryRun": true,
    }})
}

/// Posts a review from the API server's own address, and returns the reply or the error.
fn post_through_proxy(ns: &Namespace, path: &str) -> String {
    let proxy = format!("/api/v1/namespaces/{NAMESPACE}/services/https:palisade-gate:443/proxy");
    let output =
        system_kubectl("create -f - --raw").arg(proxy + path).input(build_review(ns)).output();
    output.stdout + &output.stderr
}

fn get_token(path: &str) -> &str {
    path.split('/').nth(2).unwrap()
}

#[test]
#[ignore = "needs a cluster"]
fn review_is_served_only_at_the_registered_path() {
    let ns = create_gated_namespace("paths");
    assert!(post_through_proxy(&ns, &get_review_path()).contains(VERDICT));
    for path in ["/", "/review/0123456789abcdef0123456789abcdef/1"] {
        assert!(post_through_proxy(&ns, path).contains("BadRequest"), "{path}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn serial_ordinary_pod_with_the_current_path_gets_no_verdict() {
    let ns = create_gated_namespace("pod-caller");
    let address =
        system_kubectl("get service palisade-gate -o jsonpath={.spec.clusterIP}").expect_success();
    // The pod sends its request at start, possibly before its IP is published in its status.
    let post_from_new_pod = |namespace: &str| {
        let url = format!("https://{address}{}", get_review_path());
        let command = ["python3", "-c", POST_REVIEW, &url, &build_review(&ns).to_string()];
        let mut spec = merge_json(build_sleep_pod_spec(), json!({"restartPolicy": "Never"}));
        spec["containers"] = json!([build_container("main", "palisade.test/debian:1", &command)]);
        let mut pod = ns.build_workload("Pod", &ns.name, spec);
        pod["metadata"]["namespace"] = namespace.into();
        let kubectl = |args| palisade_tests::kubectl(args).arg(format!("--namespace={namespace}"));
        kubectl("create -f -").input(pod).expect_success();
        kubectl("wait --for=jsonpath={.status.phase}=Succeeded --timeout=2m pod")
            .arg(&ns.name)
            .expect_success();
        let reply = kubectl("logs").arg(&ns.name).expect_success();
        kubectl("delete pod").arg(&ns.name).expect_success();
        reply
    };
    let reply = post_from_new_pod("kube-system");
    assert!(reply.contains(VERDICT), "{reply}");

    let learned_path = get_review_path();
    let reply = post_from_new_pod(&ns.name);
    assert!(reply.contains(REJECTION) && reply.contains("address of a pod"), "{reply}");
    wait_until_revoked(&ns, &learned_path);
}

#[track_caller]
fn wait_until_revoked(ns: &Namespace, path: &str) {
    wait_until("the path to be revoked", || {
        let reply = post_through_proxy(ns, path);
        ensure!(reply.contains("BadRequest"), "the reply is {reply}");
        Ok(())
    });
    trigger_rule(ns, "new").expect_failure(VERDICT);
}

#[test]
#[ignore = "needs a cluster"]
fn serial_path_printed_during_an_outage_is_never_valid_afterwards() {
    let ns = create_gated_namespace("printed");
    let restore = Cleanup::on_drop(|| {
        system_kubectl("scale --replicas=2 deployment/palisade-gate").expect_success();
        wait_until_gate_ready();
    });
    system_kubectl("scale --replicas=0 deployment/palisade-gate").expect_success();
    system_kubectl("wait --for=delete --timeout=2m pods -l app.kubernetes.io/component=gate")
        .expect_success();
    let printed_path = get_review_path();
    trigger_rule(&ns, "new").expect_failure(&printed_path);

    drop(restore);
    assert_ne!(get_token(&get_review_path()), get_token(&printed_path));
    assert!(post_through_proxy(&ns, &printed_path).contains("BadRequest"));
    trigger_rule(&ns, "new").expect_failure(VERDICT);
}

#[test]
#[ignore = "needs a cluster"]
fn serial_path_is_rotated_when_a_review_is_cancelled() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = create_gated_namespace("cut-off");
    let policy = build_cluster_policy(
        &ns,
        "slow",
        [build_echo_rule(&ns, "slow", service.build_api_call("/slow"))],
    );
    apply_and_wait_ready(&mut ns, &policy);
    let old_path = get_review_path();
    let request = ns.kubectl("create configmap slow --dry-run=server").start();
    wait_until("the review to be in progress", || {
        ensure!(service.read_log().contains("/slow"), "the service has not been called");
        Ok(())
    });
    assert_eq!(get_token(&get_review_path()), get_token(&old_path));
    drop(request);
    wait_until_revoked(&ns, &old_path);
}
