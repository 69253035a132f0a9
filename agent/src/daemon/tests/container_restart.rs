//! Tests of the states that the reconciler reports when a container is restarted.

use palisade_api::{Mode, proto};

use super::fixtures::*;
use crate::daemon::reconciler::Command;
use crate::rootfs::get_file_time;

#[tokio::test(start_paused = true)]
async fn replaced_container_is_omitted_from_requested_report_and_its_late_exit_is_not_sent() {
    let agent = TestAgent::start().await;
    let (mut messages, _) = agent.open_stream().await;
    agent.send_update(build_policy_update("a", Mode::Protect, "/app"));
    agent.start_pod("a").await;
    assert_eq!(messages.receive_state().await.id, "a-1");
    // Start times come from the coarse clock, so the replacement must start in a later tick.
    let first_start_time = get_file_time();
    while get_file_time() == first_start_time {
        std::thread::yield_now();
    }
    agent.start_container(build_sandbox("a"), build_container("a-0")).await.unwrap();
    assert_eq!(messages.receive_state().await.id, "a-0");

    agent.send_update(proto::Update { report_containers: true, ..Default::default() });
    assert_eq!(messages.receive_state().await.id, "a-0");
    agent.send_command(Command::ContainerEnded("a-1".into()));
    agent.send_update(proto::Update { revision: 1, ..Default::default() });
    assert_eq!(messages.wait_until_applied(1).await, []);
}
