use super::*;

/// Takes the queued Events, as `REASON NAME`.
fn take_events(fixture: &mut Fixture) -> Vec<String> {
    let events = fixture.index.take_output().1.into_iter();
    events.map(|event| format!("{} {}", event.reason, event.object.name.unwrap())).collect()
}

/// Sets 100 pods of `Deployment-web`, each with the policy label `label`.
fn set_replicas(fixture: &mut Fixture, label: Option<&str>) {
    for index in 0..100 {
        fixture.set_pod(build_pod(&format!("web-{index}"), "a", Some("ReplicaSet-web"), label));
    }
}

#[test]
fn each_change_of_workload_label_is_reported_once() {
    let mut fixture = Fixture::with_deployment(Some("p"));
    fixture.set_policy("p", build_policy_spec("protect", "/a"));
    set_replicas(&mut fixture, None);
    for (label, expected) in [
        (None, &["PolicyUnbound Deployment-web"][..]),
        (Some("p"), &["PolicyBound Deployment-web"]),
        (None, &["PolicyUnbound Deployment-web"]),
        (Some("p"), &["PolicyBound Deployment-web"]),
        (Some("q"), &["PolicyUnbound Deployment-web", "PolicyNotFound Deployment-web"]),
    ] {
        fixture.set_owner("Deployment-web", None, label);
        assert_eq!(take_events(&mut fixture), expected);
    }
}

#[test]
fn unlabelling_many_pods_is_summarized_on_their_workload() {
    let mut fixture = Fixture::with_deployment(None);
    set_replicas(&mut fixture, Some("p"));
    set_replicas(&mut fixture, None);
    let expected = ["web-0", "web-1", "web-2", "web-3", "web-4", "Deployment-web"];
    assert_eq!(take_events(&mut fixture), expected.map(|name| format!("PolicyUnbound {name}")));
}

#[test]
fn deletion_and_adoption_are_not_reported() {
    let mut fixture = Fixture::with_deployment(Some("p"));
    fixture.set_owner("ReplicaSet-old", None, Some("p"));
    fixture.set_owner("ReplicaSet-old", Some("Deployment-web"), Some("p"));
    fixture.index.set_owner("Deployment-web".into(), None);
    fixture.delete_pod("web");
    assert_eq!(take_events(&mut fixture), [""; 0]);
}

#[test]
fn new_leader_reports_only_unbinding_that_it_missed() {
    let inherited = Fixture::with_deployment(Some("p")).connect("a").pods["web"].clone();
    let mut orphaned = Fixture::new();
    orphaned.set_pod(build_pod("web", "a", None, None));
    for (mut leader, expected) in [
        (Fixture::with_deployment(Some("p")), &[][..]),
        (orphaned, &[]),
        (Fixture::with_deployment(None), &["PolicyUnbound Deployment-web"]),
    ] {
        leader.connect_with_bindings("a", vec![inherited.clone()]);
        assert_eq!(take_events(&mut leader), expected);
    }
}
