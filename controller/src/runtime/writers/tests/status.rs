//! Tests of the writers of policy statuses, ImagePolicies and the agents' ConfigMap.

use palisade_api::names::{IN_USE_FINALIZER, NODES_CONFIG_MAP};

use super::*;
use crate::runtime::model::{ImagePolicyInfo, StoredAgents};

#[tokio::test]
async fn writes_policy_status_once_with_uid_precondition() {
    let (fixture, task) = (Fixture::with_policy(), Task::PolicyStatus(build_key("p")));
    let exchanges = [("PATCH", "/namespaces/shop/workloadpolicies/p/status", Reply::Echo)];
    let [patch] = fixture.expect_requests(task.clone(), exchanges).await;
    assert_eq!(patch[0], json!({"op": "test", "path": "/metadata/uid", "value": "policy-uid"}));
    assert_eq!(patch[1]["value"]["podsBound"], 1);
    fixture.expect_requests(task, []).await;
}

#[tokio::test]
async fn adds_and_removes_finalizer_and_preserves_other_finalizers() {
    let without_finalizer = json!(["other"]);
    let with_finalizer = json!(["other", IN_USE_FINALIZER]);
    for (deletion_time, stored, expected) in [
        (None, &without_finalizer, &with_finalizer),
        (Some("2030-01-01T00:00:00Z"), &with_finalizer, &without_finalizer),
    ] {
        let fixture = Fixture::new(Value::Null);
        let object = json!({
            "metadata": {"name": "i", "resourceVersion": "7", "finalizers": stored, "deletionTimestamp": deletion_time},
        });
        let (name, info) = ImagePolicyInfo::from_object(from_value(object.clone()).unwrap());
        fixture.writers.index.with_lock(|index| index.set_image_policy(name, Some(info)));
        let exchanges = [
            ("GET", "/imagepolicies/i", Reply::Object(object)),
            ("PATCH", "/imagepolicies/i", Reply::Echo),
            ("PATCH", "/imagepolicies/i/status", NOT_FOUND),
        ];
        let [_, patch, _] = fixture.expect_requests(Task::ImagePolicy("i".into()), exchanges).await;
        assert_eq!(patch, json!({"metadata": {"finalizers": expected, "resourceVersion": "7"}}));
    }
}

#[tokio::test]
async fn patches_agents_config_map_only_when_it_differs() {
    let fixture = Fixture::new(Value::Null);
    let path = format!("/namespaces/palisade/configmaps/{NODES_CONFIG_MAP}");
    let exchanges = [("PATCH", path.as_str(), Reply::Object(json!({"metadata": {}})))];
    let [patch] = fixture.expect_requests(Task::Agents, exchanges).await;
    let agent: palisade_api::NodeAgent =
        serde_json::from_str(patch["data"]["a"].as_str().unwrap()).unwrap();
    assert!(agent.connected);

    let stored = StoredAgents { by_node: [("a".to_owned(), agent)].into(), uninstall_until: None };
    fixture.writers.index.with_lock(|index| index.set_stored_agents(stored));
    fixture.expect_requests(Task::Agents, []).await;
}
