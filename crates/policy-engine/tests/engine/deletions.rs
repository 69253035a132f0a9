//! Which rules match a DELETE request, and what their expressions read.

use palisade_api::gate::Operation;
use palisade_policy_engine::{Outcome, Policy};
use serde_json::{Value, json};

use crate::harness::*;

/// A policy that denies the deletion of `kind` with `message`.
fn build_delete_policy(kind: &str, message: &str) -> Value {
    let resources = json!({"kinds": [kind], "operations": ["DELETE"]});
    build_policy(
        json!({"match": {"resources": resources}, "validate": {"message": message, "deny": {}}}),
    )
}

/// Also checks that the webhook registration agrees with the engine.
#[track_caller]
fn matches_deletion(rule: &Value) -> bool {
    let policy = build_policy(rule.clone());
    let is_matched = evaluate_rule(&policy, &build_delete_request(build_pod())).is_some();
    let kinds = Policy::compile(&policy, &[]).unwrap().get_request_kinds();
    let is_registered = kinds.iter().any(|(_, operation)| *operation == Operation::Delete);
    assert_eq!(is_registered, is_matched, "{rule}");
    is_matched
}

#[test]
fn request_object_and_images_come_from_the_old_object() {
    let cases = [
        ("{{ request.object.metadata.labels.app || '' }}", "web"),
        ("{{ request.oldObject.metadata.labels.app }}", "web"),
        ("{{ request.object == request.oldObject }}", "true"),
        ("{{ lookup(request, 'object').metadata.name }}", "web"),
        ("{{ request.{{ 'object' }}.kind }}", "Pod"),
        ("{{ images.containers.main.tag }}", "1.2"),
    ];
    let request = build_delete_request(build_pod());
    let mut without_member = request.clone();
    without_member.as_object_mut().unwrap().remove("object");
    for (message, expected) in cases {
        for request in [&request, &without_member] {
            let actual = evaluate_rule(&build_delete_policy("Pod", message), request);
            assert_eq!(actual, build_violation(expected), "{message}");
        }
    }
}

#[test]
fn workload_deletion_exposes_template_images_and_skips_pod_rules() {
    let request = build_delete_request(json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": "web", "namespace": "shop"},
        "spec": {"template": {"spec": build_pod()["spec"]}},
    }));
    let message = "{{ images.containers.main.path }}";
    assert_eq!(
        evaluate_rule(&build_delete_policy("Deployment", message), &request),
        build_violation("acme/web")
    );
    assert_eq!(evaluate_rule(&build_delete_policy("Pod", message), &request), None);
}

#[test]
fn collection_deletion_matches_by_the_object_name() {
    let request = set_path(build_delete_request(build_pod()), "/name", "");
    let evaluate = |name: &str| {
        let policy = build_delete_policy("Pod", "{{ request.name }}");
        evaluate_rule(
            &set_path(policy, "/spec/rules/0/match/resources/names", json!([name])),
            &request,
        )
    };
    assert_eq!(evaluate("web"), build_violation("web"));
    assert_eq!(evaluate("db"), None);
}

#[test]
fn rule_that_compares_the_operation_with_delete_matches_deletions() {
    let rules = parse_yaml(
        r#"
        - preconditions: [{key: DELETE, operator: Equals, value: "{{ request.operation }}"}]
        - preconditions: {any: [{key: "{{ request.operation || 'NONE' }}", operator: AnyIn, value: [UPDATE, DELETE]}]}
        - preconditions: [{key: "{{ request.operation }}", operator: AnyIn, value: '["DELETE"]'}]
        - preconditions: [{key: "{{ request.operation }}/{{ request.name }}", operator: Equals, value: "DELETE/*"}]
        - preconditions: [{key: "{{ request.operation == 'DELETE' }}", operator: Equals, value: true}]
        - preconditions: [{key: "{{ contains(['DELETE'], '{{ request.operation }}') }}", operator: Equals, value: true}]
        - preconditions: [{key: "{{ to_lower(request.operation) }}", operator: Equals, value: delete}]
        - preconditions: [{key: "{{ map(&operation, [request]) }}", operator: AnyIn, value: [DELETE]}]
        - preconditions: [{key: "{{ length([request][?operation == 'DELETE']) }}", operator: Equals, value: 1}]
        - context: [{name: verb, variable: {jmesPath: request.operation}}]
          validate: {deny: {conditions: [{key: "{{ verb }}", operator: Equals, value: DELETE}]}}
        - context: [{name: verb, variable: {value: "{{ request }}", jmesPath: operation}}]
          preconditions: [{key: "{{ verb }}", operator: Equals, value: DELETE}]
        - context: [{name: copy, variable: {jmesPath: request}}]
          preconditions: [{key: "{{ copy.operation }}", operator: Equals, value: DELETE}]
        - context: [{name: removing, variable: {jmesPath: "request.operation == 'DELETE'"}}]
          preconditions: [{key: "{{ removing }}", operator: Equals, value: true}]
        - context: [{name: verbs, variable: {value: [DELETE]}}]
          preconditions: [{key: "{{ request.operation }}", operator: AnyIn, value: "{{ verbs }}"}]
        - validate:
            foreach:
            - list: request.object.spec.containers
              deny: {conditions: [{key: "{{ request.operation }}", operator: Equals, value: DELETE}]}
        - validate:
            foreach:
            - list: "[request.operation]"
              deny: {conditions: [{key: "{{ element }}", operator: Equals, value: DELETE}]}
        - validate: {foreach: [{list: "request.operation == 'DELETE' && request.object.spec.containers || `[]`", deny: {}}]}
        "#,
    );
    for rule in rules.as_array().unwrap() {
        assert!(matches_deletion(rule), "{rule}");
        let policy = build_policy(rule.clone());
        let is_denied =
            |request| matches!(evaluate_rule(&policy, &request), Some(Outcome::Fail(_)));
        assert!(is_denied(build_delete_request(build_pod())), "{rule}");
        assert!(!is_denied(build_create_request(build_pod())), "{rule}");
    }
}

#[test]
fn other_uses_of_delete_or_of_the_operation_do_not_match_deletions() {
    let rules = parse_yaml(
        r#"
        - preconditions: [{key: "{{ request.object.data.method }}", operator: NotEquals, value: DELETE}]
        - preconditions: [{key: "{{ request.object.spec.operation }}", operator: NotEquals, value: DELETE}]
        - preconditions: [{key: "{{ request.object.data.DELETE || '' }}", operator: Equals, value: ""}]
        - preconditions: [{key: "{{ request.operation }}", operator: NotEquals, value: CREATE, message: DELETE}]
        - preconditions: [{key: "{{ request.operation }}", operator: AnyIn, value: [CREATE, UPDATE]}]
        - preconditions:
            any:
            - {key: "{{ request.operation }}", operator: Equals, value: CREATE}
            - {key: "{{ request.name }}", operator: NotEquals, value: DELETE}
        - preconditions: [{key: "{{ request.operation == 'CREATE' || request.name != 'DELETE' }}", operator: Equals, value: true}]
        - validate: {message: "{{ request.operation }} is not DELETE: {{ request.operation != 'DELETE' }}", deny: {}}
        - context: [{name: unused, variable: {jmesPath: "request.operation == 'DELETE'"}}]
        - context: [{name: copy, variable: {jmesPath: request}}]
          preconditions: [{key: "{{ copy.name }}", operator: NotEquals, value: DELETE}]
        "#,
    );
    for rule in rules.as_array().unwrap() {
        assert!(!matches_deletion(rule), "{rule}");
    }
}
