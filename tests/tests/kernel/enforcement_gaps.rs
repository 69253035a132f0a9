//! Enforcement has no gap during policy edits, agent restarts or CPU contention.

mod storage_faults;

use std::fs;

use palisade_agent::engine::{Engine, Reason};

use crate::harness::{Container, Node, Spec, build_protect_config};

const ENTRIES: [&str; 2] = ["/bin/bash", "/usr/bin/true"];

/// Runs an allowed and an unlisted program in `loop_count` tight loops each, until /data/stop
/// exists. An allowed `echo` and a denied `true` print a line; each loop finally prints its count.
fn start_loops(container: &mut Container, loop_count: u32, extra_command: &str) {
    container.send_command(&format!(
        "exec 2>/dev/null
         repeat() {{ n=0; until [ -e /data/stop ]; do eval \"$2\"; n=$((n + 1)); done; echo $1 $n; }}
         for i in {{1..{loop_count}}}; do
             repeat allowed '/usr/bin/true || echo denied' &
             repeat unlisted '/usr/bin/echo unchecked' &
         done; {extra_command}
         wait"
    ));
}

/// Returns the number of unlisted execs that were tried.
#[track_caller]
fn stop_loops(container: &mut Container) -> u64 {
    fs::write(container.get_layer_path("data/stop"), "").unwrap();
    let output = container.read_output().output;
    let sum_counts = |kind: &str| {
        output.lines().filter_map(|line| line.strip_prefix(kind)?.parse::<u64>().ok()).sum::<u64>()
    };
    assert!(!output.contains("unchecked") && !output.contains("denied"), "{output}");
    assert!(sum_counts("allowed ") > 0 && sum_counts("unlisted ") > 0, "{output}");
    sum_counts("unlisted ")
}

fn edit_policy(container: &Container, edit_count: u32) {
    for edit in 0..edit_count {
        container
            .set_policy(build_protect_config(&[&ENTRIES[..], &[&format!("/opt/{edit}")]].concat()));
        container.node.tick();
    }
}

fn count_reported(container: &Container) -> u64 {
    container.take_violations().iter().map(|violation| violation.count).sum()
}

#[test]
#[ignore = "needs root"]
fn enforces_across_policy_edits_and_agent_restart() {
    let node = Node::new();
    let mut container = Container::start(&node, &Spec::default(), build_protect_config(&ENTRIES));
    start_loops(&mut container, 1, ":");
    edit_policy(&container, 100);
    node.kill_agent();
    node.start_agent();
    edit_policy(&container, 100);
    let attempt_count = stop_loops(&mut container);
    assert_eq!(node.count_pin_directories(), 1);
    assert!(count_reported(&container) > 0, "none of {attempt_count} was reported");

    // Execs are denied while no agent runs, and the next agent reports them.
    node.kill_agent();
    assert_ne!(container.run("for i in 1 2 3; do uname; done").status, 0);
    assert_eq!(container.run("/usr/bin/true").status, 0);
    node.start_agent();
    let violations: Vec<_> = container
        .take_violations()
        .into_iter()
        .map(|violation| (violation.executable, violation.reason, violation.count))
        .collect();
    assert_eq!(violations, [("/usr/bin/uname".to_owned(), Reason::NotListed, 3)]);

    // After a clean exit, a repeat of a reported violation keeps its details.
    container.assert_blocks("/usr/bin/uname", Reason::NotListed);
    node.with_engine(Engine::reset_counters);
    node.kill_agent();
    assert_ne!(container.run("/usr/bin/uname").status, 0);
    node.start_agent();
    let repeat = container.take_violations().remove(0);
    assert_eq!((&*repeat.executable, repeat.reason), ("/usr/bin/uname", Reason::NotListed));

    // A running agent does not depend on its pins.
    node.delete_pins();
    for _ in 0..50 {
        container.assert_blocks("/usr/bin/uname", Reason::NotListed);
    }
}

#[test]
#[ignore = "needs root"]
fn long_denies_and_counts_every_exec_across_1000_edits() {
    let node = Node::new();
    let mut container = Container::start(&node, &Spec::default(), build_protect_config(&ENTRIES));
    start_loops(&mut container, 2, ":");
    edit_policy(&container, 1000);
    let attempt_count = stop_loops(&mut container);
    assert_eq!(count_reported(&container), attempt_count);

    container.set_policy(build_protect_config(&ENTRIES));
    palisade_tests::wait_until("the old entries to be removed from the kernel", || {
        node.tick();
        anyhow::ensure!(
            node.with_engine(|engine| engine.entry_count()) == ENTRIES.len(),
            "retired entries remain"
        );
        Ok(())
    });
}

/// A real-time task that wakes often preempts the other tasks in the middle of their execs.
#[test]
#[ignore = "needs root"]
fn long_denies_every_exec_under_cpu_contention() {
    let entries = [&ENTRIES[..], &["/usr/bin/python3"]].concat();
    let mut container =
        Container::start(Node::get_shared(), &Spec::default(), build_protect_config(&entries));
    let realtime_task = "python3 -Sc '
import os, time
try: os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
except PermissionError: os.nice(-20)
for _ in range(10000):
    time.sleep(0.0002)
    if os.fork() == 0: os.execv(\"/usr/bin/echo\", [\"echo\", \"unchecked\"])
    os.wait()
open(\"/data/stop\", \"w\")'";
    start_loops(&mut container, 3, realtime_task);
    palisade_tests::wait_until("the real-time task to finish", || {
        Ok(fs::metadata(container.get_layer_path("data/stop"))?)
    });
    let attempt_count = stop_loops(&mut container) + 10_000;
    assert_eq!(count_reported(&container), attempt_count);
}
