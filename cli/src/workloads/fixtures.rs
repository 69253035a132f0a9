//! Small inventories for unit tests. An object's `Kind/name` is also its UID.

use palisade_api::names::POLICY_LABEL;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Inventory;
use crate::client::Liveness;

fn build_owner_references(owner: Option<&str>) -> Vec<Value> {
    let build_reference = |uid: &str| {
        let (kind, name) = uid.split_once('/').unwrap();
        json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid})
    };
    owner.map(build_reference).into_iter().collect()
}

/// Builds a workload or a pod on node `n`, with the policy label `policy`.
pub fn build_object(uid: &str, owner: Option<&str>, policy: Option<&str>) -> Value {
    let (kind, name) = uid.split_once('/').unwrap();
    let labels = policy.map_or(json!({}), |policy| json!({POLICY_LABEL: policy}));
    let metadata = json!({"name": name, "uid": uid, "labels": labels, "ownerReferences": build_owner_references(owner)});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": {"nodeName": "n"}})
}

/// Builds a WorkloadPolicy in protect mode that has no rules.
pub fn build_policy(name: &str, status: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": {"mode": "protect"}, "status": status})
}

/// Builds the status of a policy that protects one pod on node `n`.
pub fn build_enforced_status() -> Value {
    let node = json!({"name": "n", "backend": "lsm", "connected": true, "upToDate": true});
    json!({"mode": "protect", "podsBound": 1, "nodes": [node]})
}

/// Builds the state of a cluster whose controller has a leader.
pub fn build_liveness() -> Liveness {
    Liveness { leader: Ok("leader".into()), agents: Default::default() }
}

/// Builds an empty proposal for the workload whose UID is `owner`.
pub fn build_proposal(name: &str, owner: &str) -> Value {
    json!({"metadata": {"name": name, "ownerReferences": build_owner_references(Some(owner))}, "spec": {}})
}

/// Parses the objects, and groups them as [`Inventory::load`] does.
pub fn build_inventory(objects: &[Value], policies: &[Value], proposals: &[Value]) -> Inventory {
    fn parse<T: DeserializeOwned>(values: &[Value]) -> Vec<T> {
        serde_json::from_value(values.into()).unwrap()
    }
    Inventory::new(parse(objects), parse(policies), parse(proposals))
}
