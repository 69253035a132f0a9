//! Authentication of agents, and their restriction to their own node.

use palisade_api::proto::{self, agent_message::Message};
use palisade_tests::{
    AgentStream, Namespace, Node, SimulatedNode, installation::system_kubectl, manifest::*,
};
use serde_json::json;
use tonic::Code;

#[test]
#[ignore = "needs a cluster"]
fn accepts_only_token_bound_to_agent_pod() {
    let ns = Namespace::new("identity", Node::Host);
    let node = SimulatedNode::new(&ns.name);
    ns.kubectl("create serviceaccount palisade-agent").expect_success();
    let mut impostor = node.build_pod("namesake");
    impostor["spec"]["serviceAccountName"] = "palisade-agent".into();
    ns.apply(&impostor);
    node.connect();

    let create = "create token palisade-agent --audience=palisade-runtime";
    let create_impostor_token =
        ns.kubectl(create).args("--bound-object-kind=Pod --bound-object-name=namesake");
    for (token, expected) in [
        (create_impostor_token.expect_success(), Code::PermissionDenied),
        (system_kubectl(create).expect_success(), Code::PermissionDenied),
        (node.create_token("another-audience"), Code::Unauthenticated),
        ("nonsense".to_owned(), Code::Unauthenticated),
    ] {
        let status = AgentStream::open(&token).receive().unwrap_err();
        assert_eq!(status.code(), expected, "{status}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn agent_receives_and_reports_only_for_its_own_node() {
    let ns = Namespace::new("nodes", Node::Host);
    let nodes = ["a", "b"].map(|name| (name, SimulatedNode::new(&format!("{}-{name}", ns.name))));
    for (name, node) in &nodes {
        ns.apply(&build_policy(name, "protect", &[SLEEP]));
        ns.apply(&with_policy_label(node.build_pod(name), name));
        ns.wait_for_object(&format!("wp/{name}"), |policy| policy["status"]["podsBound"] == 1);
    }
    let (stream, update) = nodes[0].1.connect();
    assert_eq!(update.policies.iter().map(|policy| &policy.name).collect::<Vec<_>>(), ["a"]);

    let violations = ["a", "b"].map(|name| crate::tuning::build_violation(&ns, name, name)).into();
    stream.send(Message::Report(proto::Report { sequence: 1, violations, ..Default::default() }));
    stream.wait_for_acknowledgement(1).unwrap();
    let get_total = |name| ns.get(name).unwrap()["status"]["violations"]["totalViolations"].take();
    assert_eq!((get_total("wpt/a"), get_total("wpt/b")), (json!(1), json!(null)));
}
