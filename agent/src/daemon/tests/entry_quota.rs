//! Tests of a policy that exceeds its share of the entry table.

use palisade_api::{Mode, proto};

use super::fixtures::*;

/// Returns an update whose policy needs more entries than any container may have.
fn build_oversized_update(revision: u64, mode: Mode) -> proto::Update {
    let mut update = proto::Update { revision, ..build_policy_update("a", mode, "/a") };
    update.policies[0].containers.get_mut(CONTAINER).unwrap().allowed = vec![String::new(); 70_000];
    update
}

#[tokio::test(start_paused = true)]
async fn rejected_rules_are_resolved_once_and_the_mode_still_changes() {
    let agent = TestAgent::start().await;
    let (mut messages, _) = agent.open_stream().await;
    let kernel = &agent.node.kernel;
    agent.send_update(build_policy_update("a", Mode::Protect, "/a"));
    agent.start_pod("a").await;

    agent.send_update(build_oversized_update(1, Mode::Protect));
    let reports = messages.wait_until_applied(1).await;
    let message = &reports.last().unwrap().containers.last().unwrap().error_message;
    assert!(message.contains("exceeds its share") && message.contains("needs 70000"), "{message}");
    let call_count = kernel.lock().apply_calls.len();
    agent.send_update(build_oversized_update(2, Mode::Protect));
    messages.wait_until_applied(2).await;
    assert_eq!(kernel.lock().apply_calls.len(), call_count);
    assert_eq!(kernel.get_config("a-1"), Some(build_config(Mode::Protect, "/a")));

    agent.send_update(build_oversized_update(3, Mode::Monitor));
    messages.wait_until_applied(3).await;
    assert_eq!(kernel.get_config("a-1"), Some(build_config(Mode::Monitor, "/a")));

    agent.send_update(proto::Update {
        revision: 4,
        ..build_policy_update("a", Mode::Protect, "/b")
    });
    let reports = messages.wait_until_applied(4).await;
    assert_eq!(reports.last().unwrap().containers.last().unwrap().error_message, "");
    assert_eq!(kernel.get_config("a-1"), Some(build_config(Mode::Protect, "/b")));
}
