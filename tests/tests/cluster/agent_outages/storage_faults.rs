//! A full disk, damaged state files and a stalled log pipe on the node.

use anyhow::ensure;
use palisade_tests::{
    Agent, Namespace, Node, Verdict,
    installation::{Cleanup, delay_stream, system_kubectl, wait_until_runtime_ready},
    manifest::*,
    wait_until,
};
use serde_json::json;

use super::{
    NO_AGENT, build_probe_pod_spec, create_protected_namespace, get_first_exec_verdict,
    start_probe_pod, wait_until_start_denied,
};

const AGENT: Agent = Agent(Node::Host);
const STATE_DIRECTORIES: &str = "/run/palisade /var/lib/palisade";
const DAMAGED_MAP: &str = "saved policy map is stale or corrupt";

#[test]
#[ignore = "needs a cluster"]
fn serial_long_blocked_log_pipes_delay_no_container_start() {
    let ns = create_protected_namespace(Node::Host);
    let pid = AGENT.get_pid();
    // The agent's parent is the runtime's shim, which reads both pipes.
    let shim_pid = run_script(&format!("sed -n 's/^PPid:\\s*//p' /proc/{pid}/status"));
    let shim_pid: u32 = shim_pid.parse().unwrap();
    AGENT.send_signal("STOP", shim_pid);
    let stall = Cleanup::on_drop(move || AGENT.send_signal("CONT", shim_pid));
    for descriptor in [1, 2] {
        let script = format!(
            "yes $(printf %0127d 0) | LC_ALL=C dd of=/proc/{pid}/fd/{descriptor} oflag=nonblock \
             iflag=fullblock bs=4096 count=1024"
        );
        Node::Host.command("sh -c").arg(script).expect_failure("temporarily unavailable");
    }

    // The denial is logged to stderr, and each pod's violation to stdout.
    start_probe_pod(&ns, "denied", "absent");
    wait_until_start_denied(&ns, "denied", "WorkloadPolicy");
    for pod in ["first", "second"] {
        start_probe_pod(&ns, pod, "web");
        assert_eq!(get_first_exec_verdict(&ns, pod), Verdict::Blocked);
    }
    ns.wait_for_violations("web", 2);
    assert_eq!(AGENT.get_pid(), pid);

    drop(stall);
    wait_until("the queued records to be logged", || {
        let log = system_kubectl("logs --tail=-1").arg(get_agent_pod()).try_run()?;
        let is_record = |line: &&str| line.contains("policy_violation") && line.contains(&ns.name);
        ensure!(log.lines().filter(is_record).count() == 2, "the log does not have 2 records");
        Ok(())
    });
    assert_eq!(AGENT.read_metric(r#"palisade_dropped_events_total{stage="log"}"#).unwrap(), 0);
}

#[test]
#[ignore = "needs a cluster"]
fn serial_long_corrupt_state_denies_only_protected_containers_until_resynchronized() {
    let ns = create_protected_namespace(Node::Host);
    let unprotected = Namespace::new("unprotected", ns.node);
    let deployment = ns.build_workload("Deployment", "web", build_probe_pod_spec());
    ns.apply(&with_policy_label(deployment, "web"));
    let old = &ns.wait_for_pod("web");
    ns.wait_until_enforced("web", 1);
    let assert_unprotected_pod_starts = |name: &str| {
        unprotected.apply(&unprotected.build_workload("Pod", name, build_probe_pod_spec()));
        assert_eq!(get_first_exec_verdict(&unprotected, name), Verdict::Ran);
    };

    let _recovery = Cleanup::on_drop(wait_until_runtime_ready);
    let (stream_outage, agent_outage) = (delay_stream(), suspend_agent());
    // With only its header left, the policy map is a valid protobuf message.
    run_script(
        "truncate --size=11 /var/lib/palisade/policy-map
         truncate --size=100 /run/palisade/containers/* /run/palisade/outbox
         rm /run/palisade/pods/* /run/palisade/guard.pid",
    );
    let guard_pids = AGENT.list_guard_pids();
    wait_until("the guard to write its PID again", || {
        Node::Host.command("test -s /run/palisade/guard.pid").try_run()
    });
    ns.kubectl("scale --replicas=2 deployment/web").expect_success();
    let new = &wait_until("a second pod", || {
        let pods = ns.kubectl("get pods -o jsonpath={.items[*].metadata.name}").try_run()?;
        let new = pods.split(' ').find(|name| name != old).map(str::to_owned);
        new.ok_or_else(|| anyhow::anyhow!("{old} is the only pod"))
    });
    wait_until_start_denied(&ns, new, NO_AGENT);
    assert_unprotected_pod_starts("without-agent");

    drop(agent_outage);
    assert_eq!((ns.exec(old, UNAME), ns.exec(old, ID)), (Verdict::Ran, Verdict::Blocked));
    assert_eq!(AGENT.list_guard_pids(), guard_pids);
    trigger_pod_sync(&ns, new, 1);
    wait_until_start_denied(&ns, new, DAMAGED_MAP);
    assert_unprotected_pod_starts("without-controller");

    drop(stream_outage);
    wait_until_previous_programs_unpinned();
    trigger_pod_sync(&ns, new, 2);
    assert_eq!(get_first_exec_verdict(&ns, new), Verdict::Blocked);
    assert_eq!((ns.exec(old, UNAME), ns.exec(old, ID)), (Verdict::Ran, Verdict::Blocked));
    ns.wait_until_enforced("web", 2);
}

#[test]
#[ignore = "needs a cluster"]
fn serial_long_full_disk_stops_neither_enforcement_nor_edits_nor_reports() {
    let ns = create_protected_namespace(Node::Host);
    ns.apply(&build_policy("web", "protect", &["/bin/sh", SLEEP, UNAME, DATE]));
    start_probe_pod(&ns, "old", "web");
    assert_eq!(get_first_exec_verdict(&ns, "old"), Verdict::Blocked);
    ns.wait_for_violations("web", 1);
    let _mounts = mount_small_filesystems();
    // The hard links prevent the removal of a state file from freeing space.
    run_on_state_directories(
        r#"mkdir "$mount/filler"
           cp -al "$mount"/[!f]* "$mount/filler"
           ! cat /dev/zero >"$mount/filler/zeros""#,
    );

    ns.apply(&build_policy("web", "protect", &["/bin/sh", SLEEP, UNAME]));
    ns.wait_for_verdict("old", APP, DATE, Verdict::Blocked);
    start_probe_pod(&ns, "new", "web");
    assert_eq!(get_first_exec_verdict(&ns, "new"), Verdict::Blocked);
    ns.wait_for_object("wp/web", |policy| {
        policy["status"]["problems"].to_string().contains("No space left on device")
    });
    ns.wait_for_violations("web", 3);

    // The saved policy map and the checkpoint of `old` still allow DATE, and `new` has no file.
    let stream_outage = delay_stream();
    drop(suspend_agent());
    let assert_enforced = |blocked_program| {
        for pod in ["old", "new"] {
            let verdicts = (ns.exec(pod, UNAME), ns.exec(pod, blocked_program));
            assert_eq!(verdicts, (Verdict::Ran, Verdict::Blocked), "{pod}");
        }
    };
    assert_enforced(DATE);
    start_probe_pod(&ns, "denied", "web");
    wait_until_start_denied(&ns, "denied", DAMAGED_MAP);
    ns.kubectl("delete pod/denied").expect_success();

    // The controller would discard these reports if their sequence numbers were used before.
    drop(stream_outage);
    wait_until_previous_programs_unpinned();
    assert_enforced(DATE);
    ns.wait_for_violations("web", 7);
    ns.patch("wp/web", json!({"spec": {"mode": "monitor"}}));
    ns.wait_for_verdict("old", APP, DATE, Verdict::Ran);

    run_on_state_directories(r#"rm -r "$mount/filler""#);
    ns.wait_until_enforced("web", 2);
}

#[track_caller]
fn run_script(script: &str) -> String {
    Node::Host.command("sh -ec").arg(script).expect_success()
}

/// Runs `script` for each state directory, with its path in `$directory` and the mount point of
/// its temporary filesystem in `$mount`.
#[track_caller]
fn run_on_state_directories(script: &str) {
    run_script(&format!(
        "for directory in {STATE_DIRECTORIES}; do mount=/run/small-disks$directory\n{script}\ndone"
    ));
}

/// Moves each state directory to its own small filesystem until the result is dropped.
fn mount_small_filesystems() -> Cleanup {
    let _agent_outage = suspend_agent();
    run_on_state_directories(
        r#"mkdir -p "$mount"
           mount -t tmpfs -o size=16m small "$mount"
           cp -a "$directory/." "$mount"
           mount --bind "$mount" "$directory""#,
    );
    Cleanup::on_drop(|| {
        let agent_outage = suspend_agent();
        run_on_state_directories(
            r#"rm -rf "$mount/filler"
               umount --lazy "$directory"
               rm -rf "$directory"/*
               cp -a "$mount/." "$directory"
               umount --lazy "$mount""#,
        );
        drop(agent_outage);
        wait_until_runtime_ready();
    })
}

fn get_agent_pod() -> String {
    system_kubectl("get pods -o name -l app.kubernetes.io/component=agent --field-selector")
        .arg(format!("spec.nodeName={}", Node::Host.name()))
        .expect_success()
}

/// Stops the agent with SIGSTOP. Dropping the result kills the agent and replaces its pod, which
/// avoids kubelet's restart backoff.
fn suspend_agent() -> Cleanup {
    let (pod, pid) = (get_agent_pod(), AGENT.get_pid());
    AGENT.send_signal("STOP", pid);
    Cleanup::on_drop(move || {
        system_kubectl("delete --wait=false").arg(&pod).expect_success();
        // The signal may fail, because a failed liveness probe may have killed the agent.
        Node::Host.command("sh -c").arg(format!("kill -KILL {pid}")).output();
        system_kubectl("wait --for=delete --timeout=2m").arg(&pod).expect_success();
        AGENT.wait_until_serving();
    })
}

/// Makes kubelet retry the start of `pod` before its next periodic sync.
fn trigger_pod_sync(ns: &Namespace, pod: &str, attempt: u32) {
    ns.kubectl(&format!("annotate --overwrite pod/{pod} attempt={attempt}")).expect_success();
}

fn wait_until_previous_programs_unpinned() {
    wait_until("one directory of pins", || {
        let directories = run_script("ls -d /sys/fs/bpf/palisade/layout*");
        ensure!(directories.lines().count() == 1, "the directories are {directories}");
        Ok(())
    });
}
