//! Tests of the WorkloadPolicyProposal writer.

use kube::core::GroupVersionKind;
use palisade_api::{
    derive_proposal_name,
    names::{PROMOTE_LABEL, PROMOTED_FROM_ANNOTATION},
};

use super::*;

/// The proposal of the fixture's pod.
struct Target {
    name: String,
    task: Task,
    proposal_path: String,
    policy_path: String,
}

impl Target {
    fn new() -> Self {
        let name = derive_proposal_name(&GroupVersionKind::gvk("", "v1", "Pod"), "web");
        Self {
            task: Task::Proposal(build_key(&name)),
            proposal_path: format!("/namespaces/shop/workloadpolicyproposals/{name}"),
            policy_path: format!("/namespaces/shop/workloadpolicies/{name}"),
            name,
        }
    }

    /// A stored proposal that allows `/stored` and is owned by the pod `owner_uid`.
    fn build_proposal(&self, owner_uid: &str, promote_label: Option<&str>) -> Reply {
        let mut metadata = build_metadata(&self.name, "proposal-uid");
        metadata["ownerReferences"] =
            json!([{"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": owner_uid}]);
        metadata["labels"] = json!(promote_label.map(|mode| json!({PROMOTE_LABEL: mode})));
        let spec = json!({"rulesByContainer": {"app": {"executables": {"allowed": ["/stored"]}}}});
        Reply::Object(json!({"metadata": metadata, "spec": spec}))
    }
}

/// Creates a fixture whose agent has reported the program `/learned`.
fn create_learning_fixture() -> Fixture {
    let fixture = Fixture::new(Value::Null);
    let learned = proto::Learned {
        pod_uid: "pod-uid".into(),
        container: "app".into(),
        path: "/learned".into(),
        ..proto::Learned::default()
    };
    fixture.send_report(proto::Report {
        sequence: 1,
        learned: vec![learned],
        ..Default::default()
    });
    fixture
}

fn get_allowed(object: &Value) -> &Value {
    &object["spec"]["rulesByContainer"]["app"]["executables"]["allowed"]
}

#[tokio::test]
async fn creates_proposal_and_then_acknowledges_report() {
    let (fixture, target) = (create_learning_fixture(), Target::new());
    assert_eq!(fixture.take_acknowledgement(), None);
    let exchanges = [
        ("GET", &*target.proposal_path, NOT_FOUND),
        ("GET", &*target.policy_path, NOT_FOUND),
        ("POST", "/workloadpolicyproposals", Reply::Echo),
        ("PUT", "/status", Reply::Echo),
    ];
    let [_, _, created, updated] = fixture.expect_requests(target.task, exchanges).await;
    assert_eq!(*get_allowed(&created), json!(["/learned"]));
    assert_eq!(created["metadata"]["ownerReferences"][0]["uid"], "pod-uid");
    assert_eq!(updated["status"]["entries"], 1);
    assert_eq!(fixture.take_acknowledgement(), Some(1));
}

#[tokio::test]
async fn adds_entries_to_stored_proposal() {
    let target = Target::new();
    let exchanges = [
        ("GET", &*target.proposal_path, target.build_proposal("pod-uid", None)),
        ("PUT", &*target.proposal_path, Reply::Echo),
        ("PUT", "/status", Reply::Echo),
    ];
    let [_, updated, _] = create_learning_fixture().expect_requests(target.task, exchanges).await;
    assert_eq!(*get_allowed(&updated), json!(["/learned", "/stored"]));
}

#[tokio::test]
async fn replaces_proposal_of_deleted_workload_with_same_name() {
    let target = Target::new();
    let exchanges = [
        ("GET", &*target.proposal_path, target.build_proposal("deleted-uid", None)),
        ("DELETE", &*target.proposal_path, build_delete_reply()),
        ("GET", &*target.policy_path, NOT_FOUND),
        ("POST", "/workloadpolicyproposals", Reply::Echo),
        ("PUT", "/status", Reply::Echo),
    ];
    let [_, options, _, created, _] =
        create_learning_fixture().expect_requests(target.task, exchanges).await;
    assert_eq!(options["preconditions"]["uid"], "proposal-uid");
    assert_eq!(*get_allowed(&created), json!(["/learned"]));
}

#[tokio::test]
async fn does_not_recreate_proposal_whose_policy_exists() {
    let (fixture, target) = (create_learning_fixture(), Target::new());
    let exchanges = [
        ("GET", &*target.proposal_path, NOT_FOUND),
        ("GET", &*target.policy_path, Reply::Object(json!({"metadata": {}}))),
    ];
    fixture.expect_requests(target.task, exchanges).await;
    assert_eq!(fixture.take_acknowledgement(), Some(1));
}

#[tokio::test]
async fn promotion_creates_policy_before_deleting_proposal() {
    let target = Target::new();
    let exchanges = [
        ("GET", &*target.proposal_path, target.build_proposal("pod-uid", Some("monitor"))),
        ("GET", &*target.policy_path, NOT_FOUND),
        ("POST", "/namespaces/shop/workloadpolicies", Reply::Echo),
        ("DELETE", &*target.proposal_path, build_delete_reply()),
    ];
    let [_, _, policy, _] = Fixture::new(Value::Null).expect_requests(target.task, exchanges).await;
    assert_eq!(policy["spec"]["mode"], "monitor");
    let rules = &policy["spec"]["rulesByContainer"]["app"]["rules"];
    assert_eq!(rules["executables"]["allowed"], json!(["/stored"]));
    assert_eq!(policy["metadata"]["annotations"][PROMOTED_FROM_ANNOTATION], "proposal-uid");
}

#[tokio::test]
async fn promotion_does_not_overwrite_existing_policy() {
    let target = Target::new();
    let exchanges = [
        ("GET", &*target.proposal_path, target.build_proposal("pod-uid", Some("monitor"))),
        ("GET", &*target.policy_path, Reply::Object(json!({"metadata": {}}))),
        ("PUT", "/status", Reply::Echo),
    ];
    let [_, _, proposal] = Fixture::new(Value::Null).expect_requests(target.task, exchanges).await;
    let condition = proposal["status"]["conditions"].as_array().unwrap().last().unwrap();
    assert_eq!(
        (&condition["status"], &condition["reason"]),
        (&json!("False"), &json!("PolicyExists"))
    );
}
