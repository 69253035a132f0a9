//! Tests of the controller client against a tonic server on loopback.

use std::time::Duration;

use palisade_api::Mode;
use palisade_api::proto::controller_message::Message;
use palisade_api::proto::{self, ControllerMessage, agent_message};
use tokio::time::Instant;
use tonic::Status;

use super::fixtures::*;
use super::mock_controller::{MockController, SyncStream, generate_certificate};

async fn start_agent_with_controller() -> (TestAgent, MockController) {
    let (mut agent, controller) = (TestAgent::start().await, MockController::start().await);
    agent.start_client(&controller);
    (agent, controller)
}

/// Sends `update` as `revision`, waits until it is applied, and returns the Reports before that.
async fn apply_update(
    stream: &mut SyncStream,
    revision: u64,
    update: proto::Update,
) -> Vec<proto::Report> {
    stream.send(Message::Update(proto::Update { revision, ..update }));
    stream.messages.wait_until_applied(revision).await
}

#[tokio::test]
async fn sends_hello_with_inherited_bindings_on_each_stream() {
    let (_agent, mut controller) = start_agent_with_controller().await;
    let mut stream = controller.accept().await;
    let hello = stream.messages.receive_hello().await;
    assert_eq!(
        (&*hello.version, hello.backend()),
        (env!("CARGO_PKG_VERSION"), proto::Backend::Lsm)
    );
    assert_eq!(hello.inherited_bindings, []);

    let inherited = proto::Pod { bound_by: "workload-uid".into(), ..build_bound_pod("a") };
    apply_update(&mut stream, 1, build_pod_update([inherited.clone(), build_bound_pod("b")])).await;
    drop(stream);
    assert_eq!(
        controller.accept().await.messages.receive_hello().await,
        proto::Hello { inherited_bindings: vec![inherited], ..hello }
    );
}

#[tokio::test]
async fn reads_token_file_for_each_stream() {
    let (_agent, mut controller) = start_agent_with_controller().await;
    let stream = controller.accept().await;
    assert_eq!(stream.authorization, "Bearer first-token");

    std::fs::write(&controller.token_file, "second-token").unwrap();
    stream.fail(Status::unauthenticated("the token has expired"));
    assert_eq!(controller.accept().await.authorization, "Bearer second-token");
}

#[tokio::test]
async fn sends_no_request_until_ca_file_matches_server_certificate() {
    let (mut agent, mut controller) = (TestAgent::start().await, MockController::start().await);
    let trusted_ca = std::fs::read(&controller.ca_file).unwrap();
    std::fs::write(&controller.ca_file, generate_certificate().0).unwrap();
    agent.start_client(&controller);

    // The first four connections are the immediate attempts, and the fifth follows a backoff.
    wait_until("five connections", || controller.get_connection_count() >= 5).await;
    assert!(!controller.has_pending_call());
    std::fs::write(&controller.ca_file, trusted_ca).unwrap();
    controller.accept().await.messages.receive_hello().await;
}

#[tokio::test]
async fn applies_updates_and_keeps_rules_while_disconnected() {
    let (agent, mut controller) = start_agent_with_controller().await;
    let (kernel, mut stream) = (&agent.node.kernel, controller.accept().await);
    apply_update(&mut stream, 1, build_policy_update("a", Mode::Monitor, "/old")).await;
    agent.start_pod("a").await;

    // A message type that this version does not know is skipped.
    stream.responses.send(Ok(ControllerMessage { message: None })).unwrap();
    apply_update(&mut stream, 2, build_policy_update("a", Mode::Protect, "/new")).await;
    assert_eq!(kernel.get_config("a-1"), Some(build_config(Mode::Protect, "/new")));

    drop(stream);
    let mut stream = controller.accept().await;
    agent.start_container(build_sandbox("a"), build_container("a-2")).await.unwrap();
    assert_eq!(kernel.get_config("a-1"), Some(build_config(Mode::Protect, "/new")));
    assert_eq!(kernel.get_config("a-2"), Some(build_config(Mode::Protect, "/new")));

    apply_update(&mut stream, 1, proto::Update { full: true, ..Default::default() }).await;
    assert_eq!(agent.client.map.borrow().get_pod("a"), None);
}

#[tokio::test]
async fn accepts_update_above_default_grpc_size_limit() {
    let (agent, mut controller) = start_agent_with_controller().await;
    let pod = proto::Pod { workload_name: "x".repeat(5 << 20), ..build_learning_pod("a") };
    apply_update(&mut controller.accept().await, 1, build_pod_update([pod])).await;
    assert!(agent.client.map.borrow().get_pod("a").is_some());
}

#[tokio::test]
async fn resends_only_unacknowledged_reports_after_reconnect() {
    let (agent, mut controller) = start_agent_with_controller().await;
    let mut stream = controller.accept().await;
    apply_update(&mut stream, 1, build_pod_update([build_learning_pod("a")])).await;
    agent.start_pod("a").await;
    let acknowledged = stream.messages.receive_report().await;
    agent.node.kernel.emit_event("a-1", build_entry_event("/app"));
    let unacknowledged = stream.messages.receive_report().await;
    assert_eq!((acknowledged.sequence, unacknowledged.sequence), (1, 2));
    assert_eq!(unacknowledged.learned[0].path, "/app");

    stream.send(Message::Acknowledged(1));
    apply_update(&mut stream, 2, proto::Update::default()).await;
    drop(stream);
    let mut stream = controller.accept().await;
    stream.messages.receive_hello().await;
    assert_eq!(apply_update(&mut stream, 1, proto::Update::default()).await, [unacknowledged]);

    stream.send(Message::Acknowledged(2));
    apply_update(&mut stream, 2, proto::Update::default()).await;
    drop(stream);
    assert_eq!(apply_update(&mut controller.accept().await, 1, proto::Update::default()).await, []);
}

#[tokio::test]
async fn is_connected_from_first_message_until_stream_ends() {
    let (agent, mut controller) = start_agent_with_controller().await;
    let is_connected = || *agent.client.connected.borrow();
    let mut stream = controller.accept().await;
    stream.messages.receive_hello().await;
    assert!(!is_connected());

    apply_update(&mut stream, 1, proto::Update::default()).await;
    assert!(is_connected());

    stream.fail(Status::unavailable("not the leader"));
    let _next_stream = controller.accept().await;
    assert!(!is_connected());
}

#[tokio::test(start_paused = true)]
async fn backoff_doubles_with_jitter_up_to_its_limit() {
    let (mut agent, controller) = (TestAgent::start().await, MockController::start().await);
    // Without a CA file each attempt fails before it connects, so paused time measures the delays.
    std::fs::remove_file(&controller.ca_file).unwrap();
    // Each failed attempt writes the connection state.
    let mut failures = agent.client.connected.subscribe();
    agent.start_client(&controller);
    with_timeout("the first failure", failures.changed()).await.unwrap();

    let mut delays = Vec::new();
    for min_delay in [50, 100, 200, 400, 800].into_iter().chain([1000; 10]) {
        let failure_time = Instant::now();
        with_timeout("the next failure", failures.changed()).await.unwrap();
        let delay = failure_time.elapsed().as_millis();
        // Tokio rounds timers to milliseconds.
        assert!((min_delay - 1..=2 * min_delay + 2).contains(&delay), "{delay} after {delays:?}");
        delays.push(delay);
    }
    assert!(delays[5..].iter().any(|delay| *delay > 1010), "no jitter in {delays:?}");
}

#[tokio::test]
async fn backoff_resets_after_a_message() {
    let (agent, mut controller) = start_agent_with_controller().await;
    for _ in 0..3 {
        controller.accept().await.fail(Status::unauthenticated("invalid token"));
    }
    let mut stream = controller.accept().await;
    apply_update(&mut stream, 1, proto::Update::default()).await;

    // Without a reset, the next delay would be at least 400 ms.
    tokio::time::pause();
    drop(stream);
    with_frozen_clock("a reconnect within the initial backoff", async {
        let mut connected = agent.client.connected.subscribe();
        connected.wait_for(|is_connected| !is_connected).await.unwrap();
        tokio::time::advance(Duration::from_millis(110)).await;
        controller.accept().await;
    })
    .await;
}

#[tokio::test]
async fn confirms_uninstall_and_exits_on_later_update() {
    let (agent, mut controller) = start_agent_with_controller().await;
    let mut stream = controller.accept().await;
    stream.messages.receive_hello().await;

    stream.send(Message::Uninstall(proto::Uninstall {}));
    assert!(matches!(stream.messages.receive().await, agent_message::Message::Uninstalled(_)));

    let map = agent.client.map.subscribe();
    stream.send(Message::Update(proto::Update { full: true, ..Default::default() }));
    let error = agent.wait_for_exit().await.unwrap_err().to_string();
    assert!(error.contains("exiting to reinitialize"), "{error}");
    assert!(map.borrow().uninstalled);
}
