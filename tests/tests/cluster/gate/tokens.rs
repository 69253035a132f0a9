//! The audience of the token that a called service gets.

use palisade_tests::{
    Node,
    gate::{apply_and_wait_ready, build_cluster_policy, build_echo_rule},
    installation::{Cleanup, upgrade_release},
    kubectl,
    tls::load_cluster_ca,
};

use super::{outages::wait_until_gate_ready, *};

/// Applies a policy whose rule `NAME` reports the token that is sent to `HOST`, for each pair.
fn apply_echo_policy(ns: &mut Namespace, hosts: &[(&str, &str)], service: &Service) {
    let rules = hosts.iter().map(|(name, host)| {
        let changes = json!({"jmesPath": "headers.authorization", "service": {"url": format!("https://{host}/open/echo")}});
        build_echo_rule(ns, name, merge_json(service.build_api_call(""), changes))
    });
    let policy = build_cluster_policy(ns, "tokens", rules.collect::<Vec<_>>());
    apply_and_wait_ready(ns, &policy);
}

/// Whether a TokenReview for `audience` accepts the token that `rule` reports.
fn is_accepted(ns: &Namespace, rule: &str, audience: &str) -> bool {
    let header = get_echoed_reply(trigger_rule(ns, rule));
    let spec =
        json!({"token": header.as_str().unwrap().strip_prefix("Bearer "), "audiences": [audience]});
    let review =
        json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec});
    let status = kubectl("create -f -").input(review).json().unwrap()["status"].take();
    status["user"]["username"] == "system:serviceaccount:palisade-system:palisade-gate"
}

#[test]
#[ignore = "needs a cluster"]
fn token_for_one_service_is_rejected_by_another() {
    let [first, second] = [(); 2].map(|()| start_service(load_cluster_ca()));
    let mut ns = Namespace::new("audiences", Node::Host);
    let full_name = format!("{}.svc.cluster.local", first.host);
    let hosts = [("first", &*first.host), ("full-name", &full_name), ("second", &second.host)];
    apply_echo_policy(&mut ns, &hosts, &first);

    let audiences =
        [format!("{}.svc", first.host), format!("{}.svc", second.host), "palisade-gate".into()];
    for (rule, expected) in [
        ("first", [true, false, false]),
        ("full-name", [true, false, false]),
        ("second", [false, true, false]),
    ] {
        assert_eq!(
            audiences.each_ref().map(|audience| is_accepted(&ns, rule, audience)),
            expected,
            "{rule}"
        );
    }
}

#[test]
#[ignore = "needs a cluster"]
fn no_token_is_issued_for_an_audience_of_the_api_server() {
    let mut ns = Namespace::new("own-audience", Node::Host);
    let call = json!({"service": {"url": "https://kubernetes.default/api"}});
    let policy = build_cluster_policy(&ns, "api", [build_echo_rule(&ns, "api", call)]);
    apply_and_wait_ready(&mut ns, &policy);
    trigger_rule(&ns, "api")
        .expect_failure("the API server accepts the audience kubernetes.default.svc");
}

#[test]
#[ignore = "needs a cluster"]
fn serial_long_token_audience_value_selects_one_projected_token() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = Namespace::new("one-audience", Node::Host);
    apply_echo_policy(&mut ns, &[("shared", &service.host)], &service);
    let _restore = Cleanup::on_drop(|| {
        upgrade_release("--set gate.tokenAudience=");
        wait_until_gate_ready();
    });
    upgrade_release("--set gate.tokenAudience=palisade-gate");
    wait_until_gate_ready();
    assert!(is_accepted(&ns, "shared", "palisade-gate"));
    assert!(!is_accepted(&ns, "shared", &format!("{}.svc", service.host)));
}
