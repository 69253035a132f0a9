use palisade_api::{Hook, HookKind::*};

use super::*;
use crate::runtime::index::WriteOutcome;

/// Builds the pod `web`, whose container has every kind of hook and has `status`.
fn build_hook_pod(label: Option<&str>, mut status: Value) -> Value {
    let exec = json!({"command": ["/hook"]});
    let probe =
        json!({"exec": exec, "initialDelaySeconds": 60, "periodSeconds": 10, "timeoutSeconds": 1});
    let mut pod = build_pod("web", "a", None, label);
    let container = &mut pod["spec"]["containers"][0];
    container["lifecycle"] = json!({"postStart": {"exec": exec}, "preStop": {"exec": exec}});
    for field in ["startupProbe", "readinessProbe", "livenessProbe"] {
        container[field] = probe.clone();
    }
    (status["name"], status["containerID"]) = ("app".into(), "containerd://1".into());
    pod["status"] = json!({"containerStatuses": [status]});
    pod
}

fn format_time(seconds: i64) -> String {
    Timestamp::from_second(seconds).unwrap().to_string()
}

fn build_running_pod(label: Option<&str>, is_ready: bool) -> Value {
    let state = json!({"running": {"startedAt": format_time(1000)}});
    build_hook_pod(label, json!({"state": state, "started": is_ready, "ready": is_ready}))
}

/// Builds a pod whose container ended at second 2000, and that was deleted at `deletion_second`.
fn build_stopped_pod(label: Option<&str>, deletion_second: i64, grace_seconds: i64) -> Value {
    let state = json!({"terminated": {"finishedAt": format_time(2000)}});
    let mut pod = build_hook_pod(label, json!({"state": state}));
    pod["metadata"]["deletionTimestamp"] = format_time(deletion_second + grace_seconds).into();
    pod["metadata"]["deletionGracePeriodSeconds"] = grace_seconds.into();
    pod
}

fn list_finished(hooks: &[Hook]) -> Vec<palisade_api::HookKind> {
    let mut kinds: Vec<_> =
        hooks.iter().filter(|hook| hook.has_run).map(|hook| hook.kind).collect();
    kinds.sort_unstable();
    kinds
}

fn build_state_report(policy: &str, running: bool, watched_from_start: bool) -> proto::Report {
    let state = build_container_state("web", "1", policy);
    let containers = vec![proto::ContainerState { running, watched_from_start, ..state }];
    proto::Report { containers, ..proto::Report::default() }
}

fn start_bound_pod(mode: &str, report: proto::Report) -> (Fixture, MockAgent) {
    let mut fixture = Fixture::new();
    fixture.set_policy("p", build_policy_spec(mode, "/hook"));
    fixture.set_pod(build_running_pod(Some("p"), false));
    let mut agent = fixture.connect("a");
    fixture.send_report(&mut agent, report);
    (fixture, agent)
}

#[test]
fn each_hook_counts_as_run_only_after_its_evidence() {
    let (mut fixture, mut agent) = start_bound_pod("monitor", build_state_report("p", true, true));
    let hooks = fixture.write_status("p").hooks;
    assert_eq!((hooks.len(), list_finished(&hooks)), (5, vec![PostStart]));

    fixture.set_pod(build_running_pod(Some("p"), true));
    fixture.advance_seconds(72);
    let expected = [PostStart, StartupProbe, ReadinessProbe, LivenessProbe, PreStop];
    assert_eq!(list_finished(&fixture.write_status("p").hooks), expected[..3]);
    fixture.advance_seconds(1);
    assert_eq!(list_finished(&fixture.write_status("p").hooks), expected[..4]);

    fixture.set_pod(build_stopped_pod(Some("p"), 1990, 30));
    fixture.set_pod(build_stopped_pod(Some("p"), 1990, 0));
    fixture.delete_pod("web");
    assert_eq!(list_finished(&fixture.write_status("p").hooks), expected[..4]);
    fixture.send_report(&mut agent, build_state_report("p", false, true));
    assert_eq!(list_finished(&fixture.write_status("p").hooks), expected);

    let mut upgraded = build_pod("upgraded", "a", None, Some("p"));
    upgraded["spec"] = build_running_pod(None, false)["spec"].take();
    upgraded["spec"]["containers"][0]["image"] = "app:2".into();
    fixture.set_pod(upgraded);
    assert_eq!(fixture.write_status("p").hooks.iter().filter(|hook| !hook.has_run).count(), 5);
}

#[test]
fn runs_before_binding_do_not_count() {
    let (mut fixture, _) = start_bound_pod("monitor", build_state_report("p", true, false));
    fixture.advance_seconds(100);
    fixture.set_pod(build_running_pod(Some("p"), true));
    assert_eq!(list_finished(&fixture.write_status("p").hooks), []);
    fixture.advance_seconds(13);
    assert_eq!(list_finished(&fixture.write_status("p").hooks), [ReadinessProbe, LivenessProbe]);
}

#[test]
fn pre_stop_counts_only_after_graceful_stop_without_blocked_exec() {
    let cases =
        [(1990, 30, 0, true), (1990, 0, 0, false), (2001, 30, 0, false), (1990, 30, 1, false)];
    for (deletion_second, grace_seconds, blocked_count, expected) in cases {
        let (mut fixture, mut agent) =
            start_bound_pod("protect", build_state_report("p", true, true));
        fixture.set_pod(build_stopped_pod(Some("p"), deletion_second, grace_seconds));
        let blocked = proto::Violation {
            pod_uid: "web".into(),
            container: "app".into(),
            mode: proto::Mode::Protect.into(),
            ..proto::Violation::default()
        };
        let violations = vec![blocked; blocked_count];
        let report = proto::Report { violations, ..build_state_report("p", false, true) };
        fixture.send_report(&mut agent, report);
        assert_eq!(list_finished(&fixture.write_status("p").hooks).contains(&PreStop), expected);
    }
}

#[test]
fn proposal_keeps_runs_that_a_previous_leader_stored() {
    let mut fixture = Fixture::new();
    fixture.set_pod(build_running_pod(None, false));
    let mut agent = fixture.connect("a");
    fixture.send_report(&mut agent, build_state_report("", true, true));
    let key = build_key("pods-web");
    let pending = fixture.index.take_observations(&key);
    let stored = fixture.index.build_proposal_hooks(&key, &[], &pending.data);
    fixture.index.finish_observations(key.clone(), pending, WriteOutcome::Completed);
    assert_eq!((stored.len(), list_finished(&stored)), (5, vec![PostStart]));

    let mut new_leader = Fixture::new();
    assert_eq!(new_leader.index.build_proposal_hooks(&key, &stored, &Default::default()), stored);
    new_leader.set_pod(build_running_pod(None, false));
    assert_eq!(new_leader.index.build_proposal_hooks(&key, &stored, &Default::default()), stored);
}
