//! The policies in `deploy/examples/gate`.

use std::fs;

use palisade_tests::{
    Node, gate::wait_until_policy_ready, kubectl, manifest::*, tls::load_cluster_ca,
};

use super::*;
use crate::require_policy::{DENIAL, assert_only_bound_pods_are_admitted};

/// Applies the example `name`, restricted to a new namespace, with the text replacements `changes`.
fn apply_example(name: &str, label: &str, changes: &[(&str, &str)]) -> Namespace {
    let mut ns = Namespace::new(name, Node::Host);
    apply_example_to(&mut ns, name, label, changes);
    ns
}

/// Like [`apply_example`], for the existing namespace `ns`.
fn apply_example_to(ns: &mut Namespace, name: &str, label: &str, changes: &[(&str, &str)]) {
    let label = format!("security.rancher.io/{label}");
    kubectl("label namespace").arg(&ns.name).arg(format!("{label}={}", ns.name)).expect_success();
    let file = format!("{}/../deploy/examples/gate/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
    let (original_label, unique_label) =
        (format!("{label}: \"true\""), format!("{label}: {}", ns.name));
    let mut text = fs::read_to_string(file).unwrap();
    for (from, to) in changes.iter().chain([&(&*original_label, &*unique_label)]) {
        assert!(text.contains(from), "the example has no {from}");
        text = text.replace(from, to);
    }
    for object in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
        ns.apply_cluster_wide(&merge_json(object, json!({"metadata": {"name": ns.name}})));
    }
    wait_until_policy_ready(&ns.name);
}

#[test]
#[ignore = "needs a cluster"]
fn image_scanner_example_checks_pods_workloads_and_debug_containers() {
    let service = start_service(CertificateAuthority::generate());
    service.ns.apply(&build_config_map("scanner-ca", json!({"ca.crt": service.ca.pem})));
    let namespace_path = format!("namespaces/{}", service.ns.name);
    let ns = apply_example(
        "image-scanner",
        "scan",
        &[("scanner.scanner", &service.host), ("namespaces/scanner", &namespace_path)],
    );

    let denial = "the scanner has not passed every one of docker.io/vulnerable:1";
    let vulnerable = json!({"containers": [build_container(APP, "vulnerable:1", &[])]});
    for kind in ["Pod", "Deployment", "CronJob"] {
        wait_for_denial(
            || dry_run(&ns, &ns.build_workload(kind, "bad", vulnerable.clone())),
            denial,
        );
        dry_run(&ns, &ns.build_workload(kind, "good", build_sleep_pod_spec())).expect_success();
    }
    ns.apply(&ns.build_workload("Pod", "web", build_sleep_pod_spec()));
    let debug = |image| ns.kubectl("debug web --profile=general --image").arg(image);
    debug("vulnerable:1").expect_failure("the scanner has not passed");
    debug(BUSYBOX).expect_success();
}

#[test]
#[ignore = "needs a cluster"]
fn ticket_example_requires_approval_to_leave_protect_mode() {
    let service = start_service(load_cluster_ca());
    let ns = apply_example("approved-ticket", "tickets", &[("tickets.tickets", &service.host)]);
    let patch_with_ticket = |object: &str, ticket: Option<&str>, spec: &Value| {
        let metadata = json!({"annotations": {"security.rancher.io/ticket": ticket}});
        let patch = json!({"metadata": metadata, "spec": spec});
        ns.kubectl("patch --type=merge --dry-run=server").arg(object).arg("--patch").arg(patch)
    };
    let denial = "requires an approved ticket";
    let (monitor, monitor_window) =
        (json!({"mode": "monitor"}), json!({"monitorUntil": "2999-01-01T00:00:00Z"}));
    for name in ["web", "db"] {
        ns.apply(&build_policy(name, "monitor", &[SLEEP]));
        ns.apply(&build_policy(name, "protect", &[SLEEP]));
    }
    ns.wait_for_object("workloadpolicytuning/web", |_| true);

    for (object, spec) in
        [("workloadpolicy/web", &monitor), ("workloadpolicytuning/web", &monitor_window)]
    {
        for ticket in [None, Some("SEC-2"), Some("SEC-2/../SEC-1")] {
            patch_with_ticket(object, ticket, spec).expect_failure(denial);
        }
        patch_with_ticket(object, Some("SEC-1"), spec).expect_success();
    }
    patch_with_ticket("workloadpolicy/db", Some("SEC-1"), &monitor).expect_failure(denial);
    ns.apply(&build_policy("db", "protect", &[SLEEP, UNAME]));
}

#[test]
#[ignore = "needs a cluster"]
fn require_policy_example_admits_only_bound_pods_in_selected_namespaces() {
    let mut ns = Namespace::new("require-policy", Node::Host);
    assert_only_bound_pods_are_admitted(&mut ns, |ns| {
        apply_example_to(ns, "require-policy", "require-policy", &[]);
    });
    let pod = ns.build_workload("Pod", "web", build_sleep_pod_spec());
    dry_run(&Namespace::new("not-chosen", Node::Host), &pod).expect_success();

    let deployment = ns.build_workload("Deployment", "web", build_sleep_pod_spec());
    dry_run(&ns, &deployment).expect_failure(DENIAL);
    dry_run(&ns, &with_policy_label(deployment.clone(), "web")).expect_success();
    dry_run(&ns, &with_template_policy_label(deployment, "web")).expect_success();
    ns.kubectl("label deployment/bound-deploy security.rancher.io/policy-").expect_failure(DENIAL);
}
