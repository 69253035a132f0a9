//! Tests of the agent with state files that are unwritable, stale, corrupt or missing.

use std::fs;

use palisade_api::{Mode, proto};

use super::fixtures::*;
use crate::daemon::paths;
use crate::daemon::reconciler::Command;

/// Makes each write of the file `name` in `directory` fail, by occupying its temporary path.
fn block_writes(node: &TestNode, directory: &str, name: &str) {
    fs::create_dir_all(node.get_path(directory).join(format!(".{name}"))).unwrap();
}

fn build_synchronize(process: &InitProcess) -> Command {
    let pods = vec![(build_sandbox("a"), vec![process.build_container("a-1")])];
    Command::Synchronize { pods, complete: true }
}

#[tokio::test(start_paused = true)]
async fn unsaved_queue_repeats_neither_sequence_number_nor_violation() {
    let node = TestNode::new();
    let agent = node.start_agent().await;
    agent.send_update(build_policy_update("a", Mode::Protect, "/app"));
    agent.start_pod("a").await;
    node.kernel.emit_event("a-1", build_violation_event("/bin/id", 1));
    agent.stop().await;

    block_writes(&node, paths::RUNTIME_DIR, "outbox");
    let agent = node.start_agent().await;
    let (mut messages, hello) = agent.open_stream().await;
    let first = messages.receive_report().await;
    assert_eq!(first.violations[0].executable, "/bin/id");
    agent.crash().await;

    let agent = node.start_agent().await;
    let (mut messages, next_hello) = agent.open_stream().await;
    node.kernel.emit_event("a-1", build_violation_event("/bin/date", 1));
    let second = messages.receive_report().await;
    assert_eq!((next_hello.session_id, second.sequence), (hello.session_id, first.sequence + 1));
    assert_eq!((second.violations.len(), &*second.violations[0].executable), (1, "/bin/date"));
}

#[tokio::test(start_paused = true)]
async fn stale_policy_map_denies_protected_starts_and_keeps_rules_until_full_update() {
    let (node, process) = (TestNode::new(), InitProcess::spawn());
    let mut agent = node.start_agent().await;
    agent.send_update(build_policy_update("a", Mode::Monitor, "/app"));
    agent.start_policy_map_store().await;
    agent.start_pod("a").await;
    block_writes(&node, paths::STATE_DIR, "policy-map");
    let update = proto::Update { revision: 1, ..build_policy_update("a", Mode::Protect, "/app") };
    let (mut messages, _) = agent.open_stream().await;
    agent.send_update(update.clone());
    while !messages.receive_state().await.error_message.contains("policy-map") {}
    agent.crash().await;

    fs::remove_dir_all(node.get_path(paths::PODS_DIR)).unwrap();
    let agent = node.start_agent().await;
    agent.send_command(build_synchronize(&process));
    let denial = agent.start_container(build_sandbox("a"), build_container("a-2")).await;
    assert!(denial.unwrap_err().contains("stale or corrupt"));
    agent.start_pod("unbound").await;
    assert_eq!(node.kernel.get_config("a-1"), Some(build_config(Mode::Protect, "/app")));

    agent.send_update(proto::Update { full: true, ..update });
    agent.start_container(build_sandbox("a"), build_container("a-2")).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn inherited_container_is_released_only_once_it_need_not_be_protected() {
    let (node, process) = (TestNode::new(), InitProcess::spawn());
    node.kernel.lock().inherited_ids.insert("a-1".into());
    node.kernel.lock().apply_error = Some("the map is full");
    let agent = node.start_agent().await;
    let (mut messages, _) = agent.open_stream().await;
    agent.send_command(build_synchronize(&process));
    let state = messages.receive_state().await;
    assert!(state.error_message.contains("previous agent's programs"), "{state:?}");

    for (revision, mode, is_inherited) in [(1, Mode::Protect, true), (2, Mode::Monitor, false)] {
        agent.send_update(proto::Update { revision, ..build_policy_update("a", mode, "/app") });
        messages.wait_until_applied(revision).await;
        assert_eq!(node.kernel.lock().inherited_ids.contains("a-1"), is_inherited, "{mode:?}");
    }
}
