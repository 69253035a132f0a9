//! Violation counts, and exceptions that need no edit of the policy.

use std::time::{Duration, Instant};

use palisade_api::proto::{self, agent_message::Message};
use palisade_tests::{
    Namespace, Node, SimulatedNode, Verdict,
    installation::{crash_leader, wait_until_runtime_ready},
    manifest::*,
};
use serde_json::json;

/// Builds one violation in the container of `pod`, as its agent would report it.
pub fn build_violation(ns: &Namespace, pod: &str, policy: &str) -> proto::Violation {
    proto::Violation {
        pod_uid: ns.kubectl("get pod -o jsonpath={.metadata.uid}").arg(pod).expect_success(),
        container: APP.into(),
        policy: Some(proto::PolicyName { namespace: ns.name.clone(), name: policy.into() }),
        executable: ID.into(),
        count: 1,
        ..proto::Violation::default()
    }
}

fn build_report(sequence: u64, violation: proto::Violation) -> Message {
    Message::Report(proto::Report { sequence, violations: vec![violation], ..Default::default() })
}

/// Creates one bound pod on the host node and one on a simulated node.
fn create_pods_on_two_nodes(prefix: &str) -> (Namespace, SimulatedNode) {
    let ns = Namespace::new(prefix, Node::Host);
    let node = SimulatedNode::new(&ns.name);
    ns.apply(&build_policy("web", "monitor", &[SLEEP, "/usr/bin/bash"]));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "real", build_sleep_pod_spec()), "web"));
    ns.apply(&with_policy_label(node.build_pod("simulated"), "web"));
    ns.wait_for_pod("real");
    (ns, node)
}

fn trigger_violations(ns: &Namespace, count: u32) {
    let script = format!("for ((i = 0; i < {count}; i++)); do {ID}; done");
    ns.kubectl("exec real -- bash -c").arg(script).expect_success();
}

#[test]
#[ignore = "needs a cluster"]
fn tuning_tolerates_programs_and_monitors_until_deadline() {
    let ns = Namespace::new("tuning", Node::Host);
    ns.apply(&build_policy("web", "protect", &[SLEEP]));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "web", build_sleep_pod_spec()), "web"));
    assert_eq!(ns.exec(&ns.wait_for_pod("web"), ID), Verdict::Blocked);
    ns.wait_for_violations("web", 1);

    ns.patch("wpt/web", json!({"spec": {"tolerate": {APP: [ID]}}}));
    ns.wait_for_verdict("web", APP, ID, Verdict::Ran);
    assert_eq!(ns.exec("web", DATE), Verdict::Blocked);

    for (until, verdict) in [("+1hour", Verdict::Ran), ("+3sec", Verdict::Blocked)] {
        let until =
            ns.node.command("date --utc --iso-8601=seconds --date").arg(until).expect_success();
        ns.patch("wpt/web", json!({"spec": {"monitorUntil": until}}));
        ns.wait_for_verdict("web", APP, DATE, verdict);
    }
    assert_eq!(ns.get("wp/web").unwrap()["metadata"]["generation"], 1);
}

#[test]
#[ignore = "needs a cluster"]
fn serial_violation_counts_are_exact_and_written_once_per_second() {
    let (ns, node) = create_pods_on_two_nodes("flood");
    trigger_violations(&ns, 200);
    ns.wait_for_violations("web", 200);

    // The controller acknowledges once per status write, and the next Report is sent immediately.
    let (stream, _) = node.connect();
    let violation = build_violation(&ns, "simulated", "web");
    let (round_count, reports_per_round, start) = (4, 250, Instant::now());
    for sequence in 1..=round_count * reports_per_round {
        let executable = format!("/tmp/{sequence}/{}", "x".repeat(1000));
        stream.send(build_report(sequence, proto::Violation { executable, ..violation.clone() }));
        if sequence % reports_per_round == 0 {
            stream.wait_for_acknowledgement(sequence).unwrap();
        }
    }
    assert!(
        start.elapsed() >= Duration::from_secs(round_count - 1),
        "the writes took only {:?}",
        start.elapsed()
    );
    let stored = ns.get("wpt/web").unwrap();
    assert_eq!(stored["status"]["violations"]["totalViolations"], 1200);
    assert!(
        stored.to_string().len() < 100_000,
        "the tuning has {} bytes",
        stored.to_string().len()
    );
}

#[test]
#[ignore = "needs a cluster"]
fn serial_long_leader_crash_loses_no_violation_count() {
    let (ns, node) = create_pods_on_two_nodes("failover");
    let (stream, _) = node.connect();
    let violation = build_violation(&ns, "simulated", "web");
    trigger_violations(&ns, 100);
    stream.send(build_report(1, violation.clone()));
    stream.wait_for_acknowledgement(1).unwrap();
    ns.wait_for_violations("web", 101);

    // The leader is rate-limited after its write, so this report is either pending or has just been
    // written. Only this report may be counted twice.
    stream.send(build_report(2, violation.clone()));
    crash_leader();
    trigger_violations(&ns, 100);
    if stream.wait_for_acknowledgement(2).is_err() {
        let (stream, _) = node.connect();
        stream.send(build_report(2, violation));
        stream.wait_for_acknowledgement(2).unwrap();
    }
    let get_total =
        |tuning: &serde_json::Value| tuning["status"]["violations"]["totalViolations"].as_u64();
    let counted =
        get_total(&ns.wait_for_object("wpt/web", |tuning| get_total(tuning) >= Some(202)));
    assert!(counted <= Some(203), "{counted:?} were counted");
    wait_until_runtime_ready();
}
