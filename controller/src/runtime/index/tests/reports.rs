use super::*;
use crate::runtime::index::WriteOutcome;

fn build_violation_report(items: &[(&str, &str)]) -> proto::Report {
    let violation = |(pod, policy): &(&str, &str)| proto::Violation {
        pod_uid: (*pod).into(),
        container: "app".into(),
        policy: Some(proto::PolicyName { namespace: NAMESPACE.into(), name: (*policy).into() }),
        executable: "/bin/sh".into(),
        mode: proto::Mode::Protect.into(),
        count: 1,
        ..proto::Violation::default()
    };
    proto::Report { violations: items.iter().map(violation).collect(), ..Default::default() }
}

/// Pods `p` and `q` on node `a`, each bound to the policy of its name.
fn create_two_policy_fixture() -> (Fixture, MockAgent) {
    let mut fixture = Fixture::new();
    for name in ["p", "q"] {
        fixture.set_policy(name, build_policy_spec("protect", "/a"));
        fixture.set_pod(build_pod(name, "a", None, Some(name)));
    }
    let agent = fixture.connect("a");
    (fixture, agent)
}

/// Simulates a write with `outcome`, and returns the violation count that the write carried.
fn write_violations(
    fixture: &mut Fixture,
    agent: &mut MockAgent,
    policy: &str,
    outcome: WriteOutcome,
) -> i64 {
    let pending = fixture.index.take_violations(&build_key(policy));
    let count = pending.data.total_violations;
    fixture.index.finish_violations(build_key(policy), pending, outcome);
    fixture.sync_agent(agent);
    count
}

#[test]
fn acknowledges_report_after_it_and_all_earlier_reports_are_persisted() {
    let (mut fixture, mut agent) = create_two_policy_fixture();
    fixture.send_report(&mut agent, build_violation_report(&[("p", "p"), ("q", "q")]));
    fixture.send_report(&mut agent, build_violation_report(&[("p", "p")]));
    assert_eq!(write_violations(&mut fixture, &mut agent, "p", WriteOutcome::Completed), 2);
    assert_eq!(write_violations(&mut fixture, &mut agent, "q", WriteOutcome::TransientFailure), 1);
    assert_eq!(agent.acknowledged, 0);
    assert_eq!(write_violations(&mut fixture, &mut agent, "q", WriteOutcome::Completed), 1);
    assert_eq!(agent.acknowledged, 2);
}

#[test]
fn persistent_failure_acknowledges_report_and_keeps_counts() {
    let (mut fixture, mut agent) = create_two_policy_fixture();
    fixture.send_report(&mut agent, build_violation_report(&[("p", "p")]));
    write_violations(&mut fixture, &mut agent, "p", WriteOutcome::PersistentFailure);
    assert_eq!(agent.acknowledged, 1);
    assert_eq!(write_violations(&mut fixture, &mut agent, "p", WriteOutcome::Completed), 1);
}

#[test]
fn counts_resent_report_once() {
    let (mut fixture, mut old) = create_two_policy_fixture();
    fixture.send_report(&mut old, build_violation_report(&[("p", "p")]));
    let mut new = fixture.connect("a");
    fixture.index.disconnect(&old.connection);
    fixture.send_report(&mut new, build_violation_report(&[("p", "p")]));
    assert_eq!(
        (write_violations(&mut fixture, &mut new, "p", WriteOutcome::Completed), new.acknowledged),
        (1, 1)
    );
}

#[test]
fn ignores_violations_for_pods_on_other_nodes() {
    let (mut fixture, mut agent) = create_two_policy_fixture();
    let mut other_agent = fixture.connect("b");
    let build_report = || build_violation_report(&[("p", "p"), ("unknown", "p")]);
    fixture.send_report(&mut other_agent, build_report());
    assert_eq!(write_violations(&mut fixture, &mut other_agent, "p", WriteOutcome::Completed), 0);
    fixture.send_report(&mut agent, build_report());
    assert_eq!(write_violations(&mut fixture, &mut agent, "p", WriteOutcome::Completed), 2);
}

#[test]
fn resolves_deleted_pod_until_tombstone_expires() {
    let (mut fixture, mut agent) = create_two_policy_fixture();
    fixture.delete_pod("p");
    fixture.advance_seconds(60);
    fixture.send_report(&mut agent, build_violation_report(&[("p", "p")]));
    assert_eq!(write_violations(&mut fixture, &mut agent, "p", WriteOutcome::Completed), 1);
    fixture.advance_seconds(120);
    assert!(!fixture.index.is_report_resolvable(&build_violation_report(&[("p", "p")])));
}

#[test]
fn rate_limits_exec_blocked_events() {
    let (mut fixture, mut agent) = create_two_policy_fixture();
    for _ in 0..2 {
        let mut report = build_violation_report(&[("p", "p"); 40]);
        for (number, violation) in report.violations.iter_mut().enumerate() {
            violation.executable = format!("/bin/{}", number / 2);
        }
        fixture.send_report(&mut agent, report);
        let events = fixture.index.take_output().1;
        assert_eq!(events.len(), 5);
        assert!(events[4].message.contains("\"/bin/4\""));
        fixture.advance_seconds(60);
    }
}
