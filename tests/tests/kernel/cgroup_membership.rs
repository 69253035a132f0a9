//! Which processes are checked.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use palisade_agent::engine::Reason::{NotListed, Unchecked};
use palisade_agent::linux::mountinfo;
use palisade_agent::rootfs::get_file_time;

use crate::harness::{Container, Node, Spec, build_protect_config};

const ENTRIES: [&str; 2] = ["/bin/bash", "/usr/bin/true"];

/// Moves the container's shell into a new cgroup, at `path` below the one that it is in.
fn move_to_child_cgroup(container: &Container, path: &str) {
    let mounts = mountinfo::parse_visible(&fs::read("/proc/self/mountinfo").unwrap());
    let root = &mounts.iter().find(|mount| mount.fs_type == "cgroup2").unwrap().mount_point;
    let listing = fs::read_to_string(format!("/proc/{}/cgroup", container.pid)).unwrap();
    let current_cgroup = listing.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
    let child: PathBuf = root.join(current_cgroup).join(path);
    fs::create_dir_all(&child).unwrap();
    fs::write(child.join("cgroup.procs"), container.pid.to_string()).unwrap();
}

#[test]
#[ignore = "needs root"]
fn checks_child_cgroup_created_before_or_after_binding() {
    let (mut container, started) =
        (Container::create(Node::get_shared(), &Spec::default()), get_file_time());
    container.start_shell();
    move_to_child_cgroup(&container, "before");
    container.run("id");
    container.track_container(build_protect_config(&ENTRIES), started);
    container.assert_runs("/usr/bin/true");
    container.assert_blocks("id", NotListed);

    move_to_child_cgroup(&container, &"after/".repeat(40));
    container.assert_runs("/usr/bin/true");
    container.assert_blocks("uname", NotListed);
    assert!(
        Command::new("id").output().unwrap().status.success(),
        "a process outside the container was checked"
    );
    assert_eq!(container.take_events(), []);
}

#[test]
#[ignore = "needs root"]
fn checks_runc_exec_command_but_not_runc() {
    let mut container =
        Container::start(Node::get_shared(), &Spec::default(), build_protect_config(&ENTRIES));
    container.assert_runs(":");
    assert!(container.exec(&["/usr/bin/true"]).status.success());
    assert_eq!(container.take_events(), []);

    let blocked = container.exec(&["/usr/bin/id"]);
    assert!(
        !blocked.status.success() && !String::from_utf8_lossy(&blocked.stdout).contains("uid=")
    );
    assert_eq!(
        container
            .take_violations()
            .iter()
            .map(|violation| &violation.executable)
            .collect::<Vec<_>>(),
        ["/usr/bin/id"]
    );
}

#[test]
#[ignore = "needs root"]
fn denies_unlisted_entrypoint() {
    let container = Container::start(
        Node::get_shared(),
        &Spec::default(),
        build_protect_config(&["/usr/bin/true"]),
    );
    let violations = palisade_tests::wait_until("the entrypoint's violation", || {
        Some(container.take_violations())
            .filter(|violations| !violations.is_empty())
            .ok_or(anyhow::anyhow!("no violation is reported"))
    });
    assert_eq!(violations[0].executable, "/bin/bash");
    // The shell would wait for commands indefinitely.
    palisade_tests::wait_until("the container to exit", || {
        let is_running = fs::read_link(format!("/proc/{}/exe", container.pid)).is_ok();
        if is_running { anyhow::bail!("the process is still running") } else { Ok(()) }
    });
}

#[test]
#[ignore = "needs root"]
fn late_binding_reports_running_unlisted_process() {
    let setup = r"printf '#!/bin/dash\necho >/data/up; read x </data/fifo\n' >data/listed; chmod +x data/listed; mkfifo data/fifo data/up data/up2";
    let spec = Spec { setup: setup.into(), ..Spec::default() };
    let (mut container, started) = (Container::create(Node::get_shared(), &spec), get_file_time());
    container.start_shell();
    container.run("/data/listed & read x </data/up; dash -c 'echo >/data/up2; read x </data/fifo' & read x </data/up2");
    container.track_container(build_protect_config(&["/bin/bash", "/data/listed"]), started);
    container.node.with_engine(|engine| engine.scan_processes(&container.id));
    let violations: Vec<_> = container
        .take_violations()
        .into_iter()
        .map(|violation| (violation.executable, violation.reason))
        .collect();
    assert_eq!(violations, [("/usr/bin/dash".to_owned(), Unchecked)]);
}
