//! How violations of an Audit rule are reported.

use palisade_tests::{
    Node, OtlpReceiver,
    gate::{apply_and_wait_ready, build_cluster_policy, build_deny_rule},
    installation::{Cleanup, NAMESPACE, system_kubectl, upgrade_release},
    kubectl, start_receiver,
};

use super::*;

/// Applies an Audit policy that every new Secret violates, and returns the policy's name.
fn apply_audit_policy(ns: &mut Namespace) -> String {
    let policy = build_cluster_policy(ns, "audit", [build_deny_rule(ns, "secrets", "Secret")]);
    apply_and_wait_ready(
        ns,
        &merge_json(policy, json!({"spec": {"validationFailureAction": "Audit"}})),
    );
    format!("{}-audit", ns.name)
}

#[test]
#[ignore = "needs a cluster"]
fn audit_violation_warns_and_emits_events_and_metrics_except_on_dry_run() {
    let mut ns = Namespace::new("reports", Node::Host);
    let policy = apply_audit_policy(&mut ns);
    let message = format!("policy {policy}, rule secrets: no");
    for args in ["dry --dry-run=server", "real"] {
        let output = ns.kubectl("create secret generic").args(args).output();
        assert_eq!((output.code, output.stderr), (Some(0), format!("Warning: {message}")));
    }

    let wait_for_event = |namespace: &str, name: &str, expected: String| {
        palisade_tests::wait_until("an Event", || {
            let get =
                kubectl("get events -o jsonpath={.items[*].message} --namespace").arg(namespace);
            let messages =
                get.arg(format!("--field-selector=involvedObject.name={name}")).try_run()?;
            anyhow::ensure!(messages == expected, "the Event messages are {messages:?}");
            Ok(())
        });
    };
    wait_for_event(&ns.name, "real", format!("{message} (warned)"));
    wait_for_event("default", &policy, format!("rule secrets: Secret {}/real (warned)", ns.name));
    ns.wait_for_description(&format!("cpol/{policy}"), "PolicyViolation");

    let pods = system_kubectl(
        "get pods -l app.kubernetes.io/component=gate -o jsonpath={.items[*].metadata.name}",
    )
    .expect_success();
    let metrics = pods.split(' ').map(|pod| {
        let url = format!("/api/v1/namespaces/{NAMESPACE}/pods/{pod}:9782/proxy/metrics");
        // A pod that is terminating after an upgrade may not respond.
        kubectl("get --raw").arg(url).output().stdout + "\n"
    });
    let metrics = metrics.collect::<String>();
    let labels = format!(r#"action="audit",policy="{policy}",result="fail",rule="secrets""#);
    let series: Vec<_> = metrics.lines().filter(|line| line.contains(&policy)).collect();
    assert_eq!(series, [format!("palisade_gate_violations_total{{{labels}}} 1")]);
}

#[test]
#[ignore = "needs a cluster"]
fn serial_long_violation_is_exported_to_otlp_receiver() {
    let mut ns = Namespace::new("records", Node::Host);
    let _restore = Cleanup::on_drop(|| {
        upgrade_release("--set otlp.endpoint=");
        outages::wait_until_gate_ready();
    });
    upgrade_release(&format!("--set otlp.endpoint=http://{}:4317", OtlpReceiver::ADDRESS));
    outages::wait_until_gate_ready();
    let policy = apply_audit_policy(&mut ns);
    let receiver = start_receiver();
    ns.kubectl("create secret generic real").expect_success();
    let screen = receiver.wait_for_screen(&format!("policy.name: {policy}")).unwrap();
    for text in [
        "admission_violation",
        "rule.name: secrets",
        "action: audit",
        "k8s.object.name: real",
        "user.name: admin",
    ] {
        assert!(screen.contains(text), "no {text}:\n{screen}");
    }
}
