use super::*;
use crate::runtime::model::{ContainerPolicyInfo, StoredAgents};

/// The pod `web`, bound to the policy `p`, whose container `1` is running and reported.
fn create_running_fixture() -> (Fixture, MockAgent) {
    let mut fixture = Fixture::new();
    fixture.set_policy("p", build_policy_spec("protect", "/a"));
    set_container_status(&mut fixture, build_running_status("1"));
    let mut agent = fixture.connect("a");
    report_states(&mut fixture, &mut agent, [("1", true)]);
    assert_eq!(get_reason(&mut fixture), "Enforced");
    (fixture, agent)
}

fn build_running_status(id: &str) -> Value {
    json!({"containerID": format!("containerd://{id}"), "ready": true, "state": {"running": {}}})
}

/// The status after a run from second 100 to second 400.
fn build_crash_loop_status() -> Value {
    let run = json!({
        "containerID": "containerd://1",
        "exitCode": 137,
        "startedAt": "1970-01-01T00:01:40Z",
        "finishedAt": "1970-01-01T00:06:40Z",
    });
    json!({"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": run}})
}

fn set_container_status(fixture: &mut Fixture, mut status: Value) {
    let mut pod = build_pod("web", "a", None, Some("p"));
    status["name"] = "app".into();
    pod["status"] = json!({"containerStatuses": [status]});
    fixture.set_pod(pod);
}

/// Reports pairs of container ID and whether that container is running.
fn report_states<const N: usize>(
    fixture: &mut Fixture,
    agent: &mut MockAgent,
    states: [(&str, bool); N],
) {
    let build_state =
        |(id, running)| proto::ContainerState { running, ..build_container_state("web", id, "p") };
    let containers = states.map(build_state).into();
    fixture.send_report(agent, proto::Report { containers, ..Default::default() });
}

fn report_blocked_exec(fixture: &mut Fixture, agent: &mut MockAgent, unix_seconds: i64) {
    let violation = proto::Violation {
        pod_uid: "web".into(),
        container: "app".into(),
        policy: Some(proto::PolicyName { namespace: NAMESPACE.into(), name: "p".into() }),
        executable: "/bin/sh".into(),
        mode: proto::Mode::Protect.into(),
        unix_millis: unix_seconds * 1000,
        ..Default::default()
    };
    fixture.send_report(agent, proto::Report { violations: vec![violation], ..Default::default() });
}

fn get_reason(fixture: &mut Fixture) -> String {
    fixture.get_condition_reason("p", "Enforced")
}

fn is_status_queued(fixture: &mut Fixture) -> bool {
    fixture.take_tasks().contains(&Task::PolicyStatus(build_key("p")))
}

#[test]
fn running_container_needs_a_report_that_names_the_policy() {
    let (mut fixture, mut agent) = create_running_fixture();
    set_container_status(&mut fixture, build_running_status("2"));
    assert_eq!(get_reason(&mut fixture), "ContainerNotEnforced");
    // The first request follows the status write, and the second one the periodic sweep.
    for _ in 0..2 {
        assert!(fixture.sync_agent(&mut agent)[0].report_containers);
        fixture.advance_seconds(30);
    }

    for (policy, expected) in [("", "ContainerNotEnforced"), ("p", "Enforced")] {
        let containers = vec![build_container_state("web", "2", policy)];
        fixture.send_report(&mut agent, proto::Report { containers, ..Default::default() });
        assert_eq!(get_reason(&mut fixture), expected);
    }
    fixture.sync_agent(&mut agent);
    fixture.advance_seconds(30);
    assert_eq!(fixture.sync_agent(&mut agent), []);

    // A report on an earlier stream does not count for a restarted agent.
    fixture.connect("a");
    assert_eq!(get_reason(&mut fixture), "ContainerNotEnforced");
}

#[test]
fn dropped_container_is_reported_after_the_grace_period() {
    let (mut fixture, mut agent) = create_running_fixture();
    report_states(&mut fixture, &mut agent, [("1", false)]);
    fixture.advance_seconds(9);
    assert_eq!(get_reason(&mut fixture), "Enforced");
    fixture.take_tasks();
    fixture.advance_seconds(1);
    assert!(is_status_queued(&mut fixture));
    assert_eq!(get_reason(&mut fixture), "ContainerNotEnforced");
}

#[test]
fn restart_writes_no_status_and_ended_container_does_not_overwrite_its_replacement() {
    for states in
        [[("1", false), ("2", true)], [("2", true), ("1", false)], [("2", true), ("1", true)]]
    {
        let (mut fixture, mut agent) = create_running_fixture();
        report_states(&mut fixture, &mut agent, states);
        assert_eq!(fixture.index.get_status_change(&build_key("p")), None, "{states:?}");
        set_container_status(&mut fixture, build_running_status("2"));
        report_states(&mut fixture, &mut agent, [("0", false), ("1", true), ("1", false)]);
        fixture.advance_seconds(60);
        assert_eq!(fixture.index.get_status_change(&build_key("p")), None, "{states:?}");
    }
}

#[test]
fn pod_is_uncovered_unless_a_main_container_or_sidecar_is_listed() {
    let (mut fixture, mut agent) = create_running_fixture();
    let rules = json!({"init": {}});
    let spec = json!({"mode": "protect", "unlistedContainers": "allow", "rulesByContainer": rules});
    fixture.set_policy("p", spec);
    for (restart_policy, expected) in [(None, "NoContainerCovered"), (Some("Always"), "Enforced")] {
        let mut pod = build_pod("web", "a", None, Some("p"));
        pod["spec"]["initContainers"] = json!([{"name": "init", "restartPolicy": restart_policy}]);
        fixture.set_pod(pod);
        fixture.sync_agent(&mut agent);
        assert_eq!(get_reason(&mut fixture), expected);
    }
}

#[test]
fn root_prefix_is_reported_from_a_tuning_a_container_policy_and_an_unbound_policy() {
    let (mut fixture, mut agent) = create_running_fixture();
    for (entry, expected) in [("/", "AllowsEverything"), ("/opt/", "Enforced")] {
        fixture.set_tuning("p", json!({"tolerate": {"app": [entry]}}));
        fixture.sync_agent(&mut agent);
        assert_eq!(get_reason(&mut fixture), expected);
    }

    let executables = json!({"executables": {"mutable": ["/"]}});
    let spec = json!({"match": {"names": ["app"]}, "rules": executables});
    let object = from_value(json!({"metadata": {"name": "c"}, "spec": spec})).unwrap();
    let (name, info) = ContainerPolicyInfo::from_object(object);
    fixture.index.set_container_policy(name, info);
    fixture.sync_agent(&mut agent);
    assert_eq!(get_reason(&mut fixture), "AllowsEverything");

    fixture.set_policy("q", json!({"mode": "protect", "rulesByContainer": {"app": executables}}));
    assert_eq!(fixture.get_condition_reason("q", "Enforced"), "AllowsEverything");
}

#[test]
fn crash_loop_is_attributed_only_to_an_exec_blocked_near_the_exit() {
    let (mut fixture, mut agent) = create_running_fixture();
    set_container_status(&mut fixture, build_crash_loop_status());
    assert_eq!(get_reason(&mut fixture), "Enforced");
    for (unix_seconds, expected) in
        [(99, "Enforced"), (300, "Enforced"), (399, "CrashLoopOnBlockedExec")]
    {
        fixture.take_tasks();
        report_blocked_exec(&mut fixture, &mut agent, unix_seconds);
        assert!(is_status_queued(&mut fixture));
        assert_eq!(get_reason(&mut fixture), expected, "{unix_seconds}");
    }
    assert!(fixture.write_status("p").problems[0].message.contains("\"/bin/sh\""));

    let mut new_leader = Fixture::new();
    let info = fixture.index.policies.get(&build_key("p")).unwrap().info.clone();
    new_leader.index.set_policy(build_key("p"), Some(info));
    set_container_status(&mut new_leader, build_crash_loop_status());
    let mut agent = new_leader.connect("a");
    assert_eq!(get_reason(&mut new_leader), "CrashLoopOnBlockedExec");

    report_states(&mut new_leader, &mut agent, [("2", true)]);
    set_container_status(&mut new_leader, build_running_status("2"));
    assert_eq!(get_reason(&mut new_leader), "Enforced");
}

#[test]
fn uninstall_request_overrides_the_disconnect_grace_period_until_it_expires() {
    let (mut fixture, agent) = create_running_fixture();
    fixture.index.disconnect(&agent.connection);
    fixture.take_tasks();
    let uninstall_until = Some(fixture.index.now + SignedDuration::from_secs(5));
    fixture.index.set_stored_agents(StoredAgents { uninstall_until, ..Default::default() });
    fixture.advance_seconds(0);
    assert!(is_status_queued(&mut fixture));
    assert_eq!(get_reason(&mut fixture), "Uninstalled");

    fixture.advance_seconds(5);
    assert!(is_status_queued(&mut fixture));
    let mut agent = fixture.connect("a");
    agent.sequence = 1;
    report_states(&mut fixture, &mut agent, [("1", true)]);
    assert_eq!(get_reason(&mut fixture), "Enforced");
}

#[test]
fn expired_uninstall_is_not_enforced_until_the_agent_has_restarted() {
    let (mut fixture, mut agent) = create_running_fixture();
    let uninstall_until = Some(fixture.index.now + SignedDuration::from_secs(60));
    fixture.index.set_stored_agents(StoredAgents { uninstall_until, ..Default::default() });
    fixture.sync_agent(&mut agent);
    fixture.advance_seconds(60);
    fixture.sync_agent(&mut agent);
    assert_eq!(get_reason(&mut fixture), "Updating");
}
