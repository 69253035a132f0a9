//! Which API objects a policy may read, and which Services it may call.

use palisade_tests::{
    Node,
    gate::{apply_and_wait_ready, build_cluster_policy, build_echo_rule},
    installation::NAMESPACE,
};

use super::*;

#[test]
#[ignore = "needs a cluster"]
fn policy_reads_only_granted_objects_and_never_gate_secret() {
    let mut ns = Namespace::new("reader", Node::Host);
    let name = ns.name.clone();
    ns.apply(&build_config_map(&name, json!({"most": "3"})));
    let path = format!("/api/v1/namespaces/{{{{request.namespace}}}}/configmaps/{name}");
    let secret = format!("/api/v1/namespaces/{NAMESPACE}/secrets/palisade-gate");
    let mut entry = build_echo_rule(&ns, "entry", json!({}));
    entry["context"] = json!([{"name": "reply", "configMap": {"name": name, "namespace": name}}]);
    let rules = [
        build_echo_rule(&ns, "path", json!({"urlPath": path, "jmesPath": "data"})),
        build_echo_rule(&ns, "secret", json!({"urlPath": secret, "jmesPath": "kind"})),
        entry,
    ];
    let policy = build_cluster_policy(&ns, "reader", rules);
    ns.apply_cluster_wide(&policy);
    wait_for_ready_reason(&ns, &policy, "PermissionDenied");
    for rule in ["path", "entry"] {
        trigger_rule(&ns, rule).expect_failure("security.rancher.io/aggregate-to-gate");
    }

    ns.apply_cluster_wide(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": name, "labels": {"security.rancher.io/aggregate-to-gate": "true"}},
        "rules": [{"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get"]}],
    }));
    for rule in ["path", "entry"] {
        wait_for_denial(|| trigger_rule(&ns, rule), r#"{"most":"3"}"#);
    }
    trigger_rule(&ns, "secret").expect_failure("status 403");
}

#[test]
#[ignore = "needs a cluster"]
fn headless_service_is_callable_and_external_name_is_rejected() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = Namespace::new("kinds", Node::Host);
    let specs = [
        ("headless", json!({"clusterIP": "None", "selector": {"app": "service"}})),
        (
            "alias",
            json!({"type": "ExternalName", "externalName": format!("{}.svc.cluster.local", service.host)}),
        ),
    ];
    let rules = specs.map(|(name, spec)| {
        service.ns.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}));
        let url = format!("https://{name}.{}:8443/open/chunked", service.ns.name);
        build_echo_rule(&ns, name, json!({"service": {"url": url, "insecureSkipVerify": true}}))
    });
    let policy = build_cluster_policy(&ns, "kinds", rules);
    apply_and_wait_ready(&mut ns, &policy);
    wait_for_denial(|| trigger_rule(&ns, "headless"), "hello");
    trigger_rule(&ns, "alias").expect_failure("is an ExternalName");
}
