use super::*;
use crate::runtime::{index::OwnerLookupError, model::StoredAgents};

#[test]
fn sends_pod_with_policy_only_after_owners_resolve() {
    let mut fixture = Fixture::new();
    fixture.set_policy("p", build_policy_spec("protect", "/a"));
    let mut agent = fixture.connect("a");
    fixture.set_pod(build_pod("web", "a", Some("ReplicaSet-web"), None));
    fixture.set_owner("ReplicaSet-web", Some("Deployment-web"), None);
    assert_eq!(fixture.sync_agent(&mut agent), []);

    fixture.set_owner("Deployment-web", None, Some("p"));
    let [update] = &fixture.sync_agent(&mut agent)[..] else { panic!("expected one Update") };
    assert_eq!((&*update.pods[0].policy, &*update.pods[0].workload_kind), ("p", "Deployment"));
    assert_eq!(update.policies[0].name, "p");
    assert_eq!(agent.protected_namespaces, [NAMESPACE]);
}

#[test]
fn unreadable_owner_ends_chain() {
    let mut fixture = Fixture::new();
    fixture.set_pod(build_pod("db", "a", Some("Database-main"), None));
    let Some(Task::ResolveOwner(owner)) = fixture.take_tasks().pop() else {
        panic!("expected a ResolveOwner task")
    };
    fixture.index.set_owner_lookup_error(owner, OwnerLookupError::Unreadable);
    let pod = &fixture.connect("a").pods["db"];
    assert_eq!((&*pod.workload_name, pod.learn), ("Database-main", true));
}

#[test]
fn pod_label_overrides_owner_label_and_changes_rebind_running_pod() {
    let mut fixture = Fixture::with_deployment(Some("outer"));
    let mut agent = fixture.connect("a");
    for (own, outer, expected) in
        [(Some("own"), Some("outer"), "own"), (None, Some("other"), "other"), (None, None, "")]
    {
        fixture.set_owner("Deployment-web", None, outer);
        fixture.set_pod(build_pod("web", "a", Some("ReplicaSet-web"), own));
        fixture.sync_agent(&mut agent);
        assert_eq!(agent.pods["web"].policy, expected);
    }
    assert_eq!(fixture.index.take_output().1.last().unwrap().reason, "PolicyUnbound");
}

#[test]
fn binding_survives_owner_deletion_and_leader_change() {
    let mut fixture = Fixture::with_deployment(Some("p"));
    fixture.set_policy("p", build_policy_spec("protect", "/a"));
    fixture.set_owner("ReplicaSet-web", None, None);
    fixture.index.set_owner("Deployment-web".into(), None);
    let inherited = fixture.connect("a").pods["web"].clone();
    assert_eq!(inherited.policy, "p");
    assert_eq!(fixture.write_status("p").used_by, ["Pod/web"]);

    let mut new_leader = Fixture::new();
    new_leader.set_pod(build_pod("web", "a", None, None));
    new_leader.connect_with_bindings("b", vec![inherited.clone()]);
    assert_eq!(
        new_leader.connect("a").pods["web"].policy,
        "",
        "accepted a binding from another node"
    );
    assert_eq!(
        new_leader.connect_with_bindings("a", vec![inherited.clone()]).pods["web"].policy,
        "p"
    );

    let mut unlabelled = Fixture::with_deployment(None);
    assert_eq!(unlabelled.connect_with_bindings("a", vec![inherited]).pods["web"].policy, "");
}

#[test]
fn changing_owner_reference_does_not_rebind_pod() {
    let mut fixture = Fixture::with_deployment(Some("strict"));
    fixture.set_owner("Deployment-other", None, Some("lax"));
    fixture.set_pod(build_pod("web", "a", Some("Deployment-other"), None));
    assert_eq!(fixture.connect("a").pods["web"].policy, "strict");
}

#[test]
fn ignores_label_of_owned_replica_set() {
    let mut fixture = Fixture::with_deployment(None);
    fixture.set_policy("p", build_policy_spec("protect", "/a"));
    fixture.set_owner("ReplicaSet-old", Some("Deployment-web"), Some("p"));
    assert!(
        fixture.write_status("p").used_by.is_empty()
            && fixture.connect("a").protected_namespaces.is_empty()
    );
    fixture.set_owner("ReplicaSet-old", None, Some("p"));
    assert_eq!(fixture.write_status("p").used_by, ["ReplicaSet/ReplicaSet-old"]);
}

#[test]
fn pods_in_own_namespace_are_neither_bound_nor_learned() {
    let mut fixture = Fixture::new();
    let mut own = build_pod("agent", "a", Some("DaemonSet-agent"), Some("p"));
    own["metadata"]["namespace"] = "palisade".into();
    fixture.set_pod(own);
    let pod = &fixture.connect("a").pods["agent"];
    assert_eq!((&*pod.policy, pod.learn), ("", false));
}

#[test]
fn mirror_annotation_cannot_impersonate_another_pod() {
    let mut fixture = Fixture::new();
    fixture.set_pod(build_pod("real-pod", "a", None, Some("p")));
    for (name, mirrored) in [("forged", "real-pod"), ("mirror", "0123abcd"), ("late", "0123abcd")] {
        let mut mirror = build_pod(name, "a", None, None);
        mirror["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": mirrored});
        fixture.set_pod(mirror);
    }
    let pods = fixture.connect("a").pods;
    assert_eq!((&*pods["real-pod"].policy, &*pods["0123abcd"].workload_name), ("p", "mirror"));
}

#[test]
fn owner_cycle_terminates() {
    let mut fixture = Fixture::with_deployment(Some("p"));
    fixture.set_owner("Deployment-web", Some("ReplicaSet-web"), Some("p"));
    assert_eq!(fixture.connect("a").pods["web"].policy, "p");
}

#[test]
fn sends_uninstall_only_until_request_expires() {
    let mut fixture = Fixture::with_deployment(None);
    let mut agent = fixture.connect("a");
    let until = fixture.index.now + SignedDuration::from_secs(60);
    fixture
        .index
        .set_stored_agents(StoredAgents { uninstall_until: Some(until), ..Default::default() });
    fixture.sync_agent(&mut agent);
    assert!(agent.is_uninstalled && fixture.connect("b").is_uninstalled);
    fixture.index.handle_uninstalled(&agent.connection);
    assert!(fixture.index.get_agent_changes()["a"].as_ref().unwrap().is_uninstalled);
    fixture.index.set_stored_agents(StoredAgents::default());
    assert_eq!(fixture.sync_agent(&mut agent).len(), 0);
    fixture.advance_seconds(61);
    assert_eq!(fixture.sync_agent(&mut agent).len(), 1);
    assert!(!fixture.index.get_agent_changes()["a"].as_ref().unwrap().is_uninstalled);
    assert!(!fixture.connect("a").is_uninstalled);
}
