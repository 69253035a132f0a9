//! A container whose checkpoint is damaged stays enforced by the previous agent's programs.

use std::fs;

use crate::harness::{Container, Node, Spec, build_monitor_config, build_protect_config};

const ENTRIES: [&str; 2] = ["/bin/bash", "/usr/bin/true"];

#[track_caller]
fn assert_enforced(container: &mut Container) {
    assert_eq!(container.run("/usr/bin/true").status, 0);
    assert_ne!(container.run("uname").status, 0);
}

#[test]
#[ignore = "needs root"]
fn previous_programs_enforce_only_containers_with_damaged_checkpoints() {
    let node = Node::new();
    let start = |config| Container::start(&node, &Spec::default(), config);
    let mut intact = start(build_protect_config(&ENTRIES));
    let mut truncated = start(build_protect_config(&ENTRIES));
    let mut stale = start(build_monitor_config(&ENTRIES));
    let monitor_checkpoint = fs::read(node.get_checkpoint_path(&stale.id)).unwrap();
    stale.set_policy(build_protect_config(&ENTRIES));
    fs::write(node.get_checkpoint_path(&stale.id), monitor_checkpoint).unwrap();
    let file = fs::File::options().write(true).open(node.get_checkpoint_path(&truncated.id));
    file.unwrap().set_len(100).unwrap();

    for _ in 0..2 {
        node.kill_agent();
        node.start_agent();
        assert_eq!(node.count_pin_directories(), 2);
        [&mut intact, &mut truncated, &mut stale].into_iter().for_each(assert_enforced);
    }

    intact.set_policy(build_monitor_config(&ENTRIES));
    stale.track_container(build_monitor_config(&ENTRIES), 0);
    assert_eq!((intact.run("uname").status, stale.run("uname").status), (0, 0));
    assert_enforced(&mut truncated);
    drop(truncated);
    assert_eq!(node.count_pin_directories(), 1);
}
