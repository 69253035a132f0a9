//! Failed calls to a service.

use std::thread;

use anyhow::ensure;
use palisade_tests::{
    Node,
    gate::{apply_and_wait_ready, build_cluster_policy, build_echo_rule},
    manifest::build_list,
    wait_until,
};

use super::*;

/// Returns each fault's name, a call that triggers it, and the cause that the message must contain.
fn list_faults(service: &Service) -> Vec<(&'static str, Value, &'static str)> {
    let build_call =
        |path, change| merge_json(service.build_api_call(path), json!({"service": change}));
    let build_call_to_url = |url: String| build_call("", json!({"url": url}));
    vec![
        ("slow", build_call("/slow", json!({"timeout": "200ms"})), "timed out after 200ms"),
        (
            "dead",
            service.build_api_call(&format!(":{}/", Service::CLOSED_PORT)),
            "connection refused",
        ),
        (
            "absent",
            build_call_to_url(format!("https://absent.{}/", service.ns.name)),
            "there is no Service",
        ),
        (
            "redirect",
            service.build_api_call("/redirect"),
            "status 302, and redirects are not followed",
        ),
        ("broken", service.build_api_call("/broken"), "status 500"),
        ("endless", service.build_api_call("/endless"), "larger than 4 MiB"),
        ("text", service.build_api_call("/text"), "not JSON"),
        (
            "authority",
            build_call("/echo", json!({"caBundle": CertificateAuthority::generate().pem})),
            "not signed by a trusted CA",
        ),
        (
            "name",
            build_call_to_url(format!("https://{}.svc/echo", service.host)),
            "not valid for name",
        ),
    ]
}

#[test]
#[ignore = "needs a cluster"]
fn failed_call_reports_cause_and_applies_default_or_failure_policy() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = Namespace::new("faults", Node::Host);
    let faults = list_faults(&service);
    let cases = [
        ("fail", json!({}), json!({})),
        ("ignore", json!({}), json!({"failurePolicy": "Ignore"})),
        ("audit", json!({}), json!({"validationFailureAction": "Audit"})),
        ("default", json!({"default": "fallback"}), json!({})),
    ];
    for (case, call_changes, spec_changes) in &cases {
        let rules = faults.iter().map(|(fault, call, _)| {
            build_echo_rule(
                &ns,
                &format!("{case}-{fault}"),
                merge_json(call.clone(), call_changes.clone()),
            )
        });
        let policy =
            merge_json(build_cluster_policy(&ns, case, rules), json!({"spec": spec_changes}));
        apply_and_wait_ready(&mut ns, &policy);
    }

    for (case, ..) in cases {
        let objects = faults
            .iter()
            .map(|(fault, ..)| build_config_map(&format!("{case}-{fault}"), json!({})));
        let CommandOutput { stdout, stderr, .. } = dry_run(&ns, &build_list(objects)).output();
        for (fault, _, cause) in &faults {
            let prefix = format!("policy {}-{case}, rule {case}-{fault}: ", ns.name);
            let line = stderr.lines().find(|line| line.contains(&prefix));
            let line = line.unwrap_or_else(|| panic!("no line contains {prefix:?} in {stderr}"));
            let expected =
                if case == "default" { [r#"["fallback"]"#; 2] } else { ["entry reply", cause] };
            assert!(expected.iter().all(|text| line.contains(text)), "{line}");
            let is_admitted = stdout.contains(&format!("configmap/{case}-{fault} "));
            assert_eq!(is_admitted, matches!(case, "ignore" | "audit"), "{line}");
        }
        assert!(!stderr.contains("private words"), "{stderr}");
    }
    assert!(!service.read_log().contains("redirected"));
}

#[test]
#[ignore = "needs a cluster"]
fn pending_review_does_not_block_other_reviews() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = Namespace::new("held", Node::Host);
    let rules = ["held", "release"]
        .map(|name| build_echo_rule(&ns, name, service.build_api_call(&format!("/open/{name}"))));
    let policy = build_cluster_policy(&ns, "held", rules);
    apply_and_wait_ready(&mut ns, &policy);

    // With three pending reviews, each of the two replicas most likely has at least one.
    wait_until("reviews to be released by later ones", || {
        thread::scope(|scope| {
            let pending = [(); 3].map(|()| scope.spawn(|| trigger_rule(&ns, "held").output()));
            while !pending.iter().all(|review| review.is_finished()) {
                trigger_rule(&ns, "release").output();
            }
            let outputs = pending.map(|review| review.join().unwrap());
            ensure!(outputs.iter().all(|output| output.stderr.contains("released")), "{outputs:?}");
            Ok(())
        })
    });
}

#[test]
#[ignore = "needs a cluster"]
fn long_retries_stop_before_webhook_timeout() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = Namespace::new("deadline", Node::Host);
    let call = merge_json(
        service.build_api_call("/slow"),
        json!({"service": {"timeout": "5s", "retries": 5}}),
    );
    let policy = build_cluster_policy(&ns, "late", [build_echo_rule(&ns, "late", call)]);
    apply_and_wait_ready(&mut ns, &policy);
    wait_for_denial(|| trigger_rule(&ns, "late"), "rule late: context entry reply");
}
