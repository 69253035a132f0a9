//! Tests of the WorkloadPolicyTuning writer, and of how failed writes affect acknowledgements.

use tokio::time::Instant;

use super::*;
use crate::runtime::writers::{PERSISTENT_FAILURE_COUNT, TASK_TIMEOUT};

const COLLECTION: &str = "/namespaces/shop/workloadpolicytunings";
const OBJECT: &str = "/namespaces/shop/workloadpolicytunings/p";
const STATUS: &str = "/namespaces/shop/workloadpolicytunings/p/status";

fn build_task() -> Task {
    Task::Tuning(build_key("p"))
}

/// A stored tuning that has 10 violations and is owned by the policy `owner_uid`.
fn build_tuning(owner_uid: Option<&str>) -> Reply {
    let mut metadata = build_metadata("p", "tuning-uid");
    metadata["ownerReferences"] = json!(owner_uid.map(|uid| [
        json!({"apiVersion": "v", "kind": "WorkloadPolicy", "name": "p", "uid": uid})
    ]));
    let status = json!({"violations": {"totalViolations": 10}});
    Reply::Object(
        json!({"metadata": metadata, "spec": {"tolerate": {"app": ["/a"]}}, "status": status}),
    )
}

/// Reports two violations.
fn report_violations(fixture: &Fixture, sequence: u64) {
    let violation = proto::Violation {
        pod_uid: "pod-uid".into(),
        container: "app".into(),
        policy: Some(proto::PolicyName { namespace: "shop".into(), name: "p".into() }),
        executable: "/bin/sh".into(),
        count: 2,
        ..proto::Violation::default()
    };
    fixture.send_report(proto::Report {
        sequence,
        violations: vec![violation],
        ..Default::default()
    });
}

/// Expects a successful status write, and returns its total violation count.
async fn write_violations(fixture: &Fixture) -> Value {
    let exchanges =
        [("GET", OBJECT, build_tuning(Some("policy-uid"))), ("PUT", STATUS, Reply::Echo)];
    let [_, tuning] = fixture.expect_requests(build_task(), exchanges).await;
    assert_eq!(tuning["metadata"]["resourceVersion"], "7");
    tuning["status"]["violations"]["totalViolations"].clone()
}

#[tokio::test]
async fn creates_missing_tuning_owned_by_policy() {
    let exchanges = [("GET", OBJECT, NOT_FOUND), ("POST", COLLECTION, Reply::Echo)];
    let [_, tuning] = Fixture::with_policy().expect_requests(build_task(), exchanges).await;
    assert_eq!(tuning["metadata"]["ownerReferences"][0]["uid"], "policy-uid");
}

#[tokio::test]
async fn adopts_unowned_tuning_and_keeps_its_spec() {
    let exchanges = [("GET", OBJECT, build_tuning(None)), ("PUT", OBJECT, Reply::Echo)];
    let [_, tuning] = Fixture::with_policy().expect_requests(build_task(), exchanges).await;
    assert_eq!(tuning["metadata"]["ownerReferences"][0]["uid"], "policy-uid");
    assert_eq!(tuning["spec"]["tolerate"], json!({"app": ["/a"]}));
}

#[tokio::test]
async fn replaces_tuning_of_deleted_policy() {
    let exchanges = [
        ("GET", OBJECT, build_tuning(Some("deleted-uid"))),
        ("DELETE", OBJECT, build_delete_reply()),
        ("POST", COLLECTION, Reply::Echo),
    ];
    let [_, options, tuning] =
        Fixture::with_policy().expect_requests(build_task(), exchanges).await;
    assert_eq!(options["preconditions"]["uid"], "tuning-uid");
    assert_eq!(tuning["metadata"]["ownerReferences"][0]["uid"], "policy-uid");
    assert_eq!(tuning["spec"]["tolerate"]["app"], Value::Null);
}

#[tokio::test]
async fn conflict_defers_acknowledgement_and_retry_counts_each_violation_once() {
    let fixture = Fixture::with_policy();
    report_violations(&fixture, 1);
    fixture.api.set_replies([build_tuning(Some("policy-uid")), Reply::Error(409, "Conflict")]);
    fixture.writers.run_task(build_task(), 0).await.unwrap_err();
    assert_eq!(fixture.api.take_requests().len(), 2);
    assert_eq!(
        (fixture.take_acknowledgement(), fixture.writers.metrics.failed_tasks.get()),
        (None, 1)
    );

    report_violations(&fixture, 2);
    assert_eq!(write_violations(&fixture).await, 14);
    assert_eq!(fixture.take_acknowledgement(), Some(2));
}

#[tokio::test]
async fn only_persistent_failure_acknowledges_report_and_counts_are_kept() {
    for (code, failure_count, expected_sequence) in [
        (422, 0, Some(1)),
        (500, PERSISTENT_FAILURE_COUNT - 1, None),
        (500, PERSISTENT_FAILURE_COUNT, Some(1)),
    ] {
        let fixture = Fixture::with_policy();
        report_violations(&fixture, 1);
        fixture.api.set_replies([Reply::Error(code, "Failure")]);
        fixture.writers.run_task(build_task(), failure_count).await.unwrap_err();
        assert_eq!(fixture.api.take_requests().len(), 1);
        assert_eq!(fixture.take_acknowledgement(), expected_sequence, "{code}, {failure_count}");
        assert_eq!(write_violations(&fixture).await, 12);
    }
}

#[tokio::test]
async fn terminating_namespace_completes_task() {
    let fixture = Fixture::with_policy();
    report_violations(&fixture, 1);
    let exchanges = [("GET", OBJECT, NOT_FOUND), ("POST", COLLECTION, Reply::NamespaceTerminating)];
    fixture.expect_requests(build_task(), exchanges).await;
    assert_eq!(fixture.take_acknowledgement(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn unanswered_request_times_out_without_acknowledgement() {
    let fixture = Fixture::with_policy();
    report_violations(&fixture, 1);
    fixture.api.set_replies([Reply::Never]);
    let start = Instant::now();
    fixture.writers.run_task(build_task(), 0).await.unwrap_err();
    assert_eq!(start.elapsed().as_secs(), TASK_TIMEOUT.as_secs());
    assert_eq!(fixture.take_acknowledgement(), None);
}
