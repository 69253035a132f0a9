//! Deletions, comparisons and request wildcards, through the API server.

use palisade_tests::{
    Node,
    gate::{apply_and_wait_ready, build_cluster_policy, build_deny_rule},
    kubectl,
    manifest::*,
};

use super::*;

/// A rule without `operations` that denies with its own name as the message.
fn build_rule(ns: &Namespace, name: &str, kind: &str, condition: Value) -> Value {
    let validate = json!({"message": name, "deny": {"conditions": [condition]}});
    let mut rule = merge_json(build_deny_rule(ns, name, kind), json!({"validate": validate}));
    rule["match"]["resources"].as_object_mut().unwrap().remove("operations");
    rule
}

fn build_condition(key: &str, operator: &str, value: impl Into<Value>) -> Value {
    json!({"key": key, "operator": operator, "value": value.into()})
}

fn restrict_rule(rule: Value, resources: Value) -> Value {
    merge_json(rule, json!({"match": {"resources": resources}}))
}

#[test]
#[ignore = "needs a cluster"]
fn delete_rule_reads_the_old_object_and_its_images() {
    let mut ns = Namespace::new("deletion", Node::Host);
    for (name, retention) in [("ledger", "permanent"), ("cache", "none")] {
        ns.apply(&build_config_map(name, json!({"retention": retention})));
    }
    for (name, image) in [("database", "postgres:17"), ("web", "nginx:1")] {
        let pod = json!({"containers": [build_container(APP, image, &[])]});
        ns.apply(&merge_json(
            ns.build_workload("Deployment", name, pod),
            json!({"spec": {"replicas": 0}}),
        ));
    }
    let retention = "{{ request.object.data.retention || '' }}";
    let images = "{{ images.containers.*.name }}";
    let rules = [
        restrict_rule(
            build_rule(
                &ns,
                "retained",
                "ConfigMap",
                build_condition(retention, "Equals", "permanent"),
            ),
            json!({"operations": ["DELETE"], "names": ["ledger", "cache"]}),
        ),
        restrict_rule(
            build_rule(&ns, "stateful", "Deployment", build_condition(images, "AnyIn", "postgres")),
            json!({"operations": ["DELETE"]}),
        ),
    ];
    let policy = build_cluster_policy(&ns, "deletion", rules);
    apply_and_wait_ready(&mut ns, &policy);

    ns.kubectl("delete configmap/ledger").expect_failure("rule retained: retained");
    ns.kubectl("delete deployment/database").expect_failure("rule stateful: stateful");
    ns.kubectl("delete configmap/cache deployment/web").expect_success();
    let collection = format!("/api/v1/namespaces/{}/configmaps", ns.name);
    kubectl("delete --raw").arg(collection).expect_failure("rule retained: retained");
    assert!(ns.exists("configmap/ledger"));
}

#[test]
#[ignore = "needs a cluster"]
fn only_a_rule_that_compares_the_operation_with_delete_blocks_deletions() {
    let mut ns = Namespace::new("operation", Node::Host);
    let uses_delete = json!({"method": "DELETE"});
    for name in ["legacy", "pinned"] {
        ns.apply(&build_config_map(name, uses_delete.clone()));
    }
    let method = build_condition("{{ request.object.data.method || '' }}", "Equals", "DELETE");
    let methods = merge_json(
        build_rule(&ns, "methods", "ConfigMap", method),
        json!({
            "preconditions": [build_condition("{{ request.operation }}", "NotEquals", "UPDATE")],
            "validate": {"message": "cannot {{ request.operation }}"},
        }),
    );
    let pinned = merge_json(
        build_rule(&ns, "pinned", "ConfigMap", build_condition("{{ verb }}", "Equals", "DELETE")),
        json!({"context": [{"name": "verb", "variable": {"jmesPath": "request.operation"}}]}),
    );
    let pinned = restrict_rule(pinned, json!({"names": ["pinned"]}));
    let policy = build_cluster_policy(&ns, "operation", [methods, pinned]);
    apply_and_wait_ready(&mut ns, &policy);

    dry_run(&ns, &build_config_map("new", uses_delete))
        .expect_failure("rule methods: cannot CREATE");
    ns.kubectl("delete configmap/legacy").expect_success();
    ns.kubectl("delete configmap/pinned").expect_failure("rule pinned: pinned");
}

#[test]
#[ignore = "needs a cluster"]
fn incomparable_operands_follow_the_failure_policy() {
    let mut ns = Namespace::new("operands", Node::Host);
    for (name, failure_policy) in [("closed", "Fail"), ("open", "Ignore")] {
        let condition = build_condition("{{ request.object.data.cpu }}", "GreaterThan", 2);
        let rule =
            restrict_rule(build_rule(&ns, "cpu", "ConfigMap", condition), json!({"names": [name]}));
        let spec = json!({"spec": {"failurePolicy": failure_policy}});
        let policy = merge_json(build_cluster_policy(&ns, name, [rule]), spec);
        apply_and_wait_ready(&mut ns, &policy);
    }
    let create = |name, cpu: &str| dry_run(&ns, &build_config_map(name, json!({"cpu": cpu})));

    for name in ["closed", "open"] {
        create(name, "750m").expect_success();
        create(name, "2500m").expect_failure("rule cpu: cpu");
    }
    for (name, expected_code) in [("closed", 1), ("open", 0)] {
        let CommandOutput { code, stderr, .. } = create(name, "plenty").output();
        assert_eq!(code, Some(expected_code), "{stderr}");
        assert!(stderr.contains("cannot compare a string in key with a number"), "{stderr}");
        assert!(!stderr.contains("plenty"), "{stderr}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn wildcard_in_a_role_bypasses_no_deny_list_allow_list_or_precondition() {
    let mut ns = Namespace::new("wildcards", Node::Host);
    let verbs = "{{ request.object.rules[].verbs[] }}";
    let resources = "{{ request.object.rules[].resources[] }}";
    let deny_list =
        build_rule(&ns, "deny-list", "Role", build_condition(verbs, "AnyIn", json!(["escalate"])));
    let allow_list = merge_json(
        build_rule(&ns, "allow-list", "Role", build_condition(verbs, "AnyNotIn", json!(["get"]))),
        json!({"preconditions": [build_condition("secrets", "AnyIn", resources)]}),
    );
    let policy = build_cluster_policy(&ns, "roles", [deny_list, allow_list]);
    let policy = merge_json(policy, json!({"spec": {"failurePolicy": "Ignore"}}));
    apply_and_wait_ready(&mut ns, &policy);
    let create_role = |resource: &str, verb: &str| {
        let role = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "app"},
            "rules": [{"apiGroups": [""], "resources": [resource], "verbs": [verb]}],
        });
        dry_run(&ns, &role)
    };

    create_role("pods", "list").expect_success();
    create_role("*", "get").expect_success();
    create_role("pods", "*").expect_failure("rule deny-list: deny-list (a * or ? in the request");
    create_role("secrets", "*").expect_failure("rule allow-list");
    create_role("*", "list").expect_failure("rule allow-list");
    create_role("*", "*").expect_failure("rule allow-list");
}
