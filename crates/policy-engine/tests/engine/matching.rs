//! The requests that a rule matches.

use palisade_api::gate::Operation;
use palisade_policy_engine::{Outcome, Policy};
use serde_json::{Value, json};

use crate::harness::*;

fn matches_rule(rule: &str, request: &Value) -> bool {
    evaluate_rule(&build_policy(parse_yaml(rule)), request).is_some()
}

fn build_workload(kind: &str, pod: Value) -> Value {
    let template = json!({"template": {"metadata": {"labels": pod["metadata"]["labels"]}, "spec": pod["spec"]}});
    let (version, spec) = match kind {
        "CronJob" => ("batch/v1", json!({"jobTemplate": {"spec": template}})),
        _ => ("apps/v1", template),
    };
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": "owner", "namespace": "shop"}, "spec": spec})
}

#[test]
fn every_filter_field_must_match() {
    let cases = [
        ("names: [w*]", "names: [w]"),
        ("names: [db, '*b']", "names: [webs]"),
        ("namespaces: [shop]", "namespaces: [sho]"),
        ("namespaces: ['s??p']", "namespaces: ['shop-*']"),
        ("operations: [CREATE]", "operations: [UPDATE]"),
        ("annotations: {x: 'a*'}", "annotations: {z: '*'}"),
        ("selector: {matchLabels: {app: web}}", "selector: {matchLabels: {app: db}}"),
        ("selector: {matchLabels: {'a*': '*'}}", "selector: {matchLabels: {tier: '*'}}"),
        (
            "selector: {matchExpressions: [{key: z, operator: NotIn, values: [a]}]}",
            "selector: {matchExpressions: [{key: app, operator: DoesNotExist}]}",
        ),
        (
            "namespaceSelector: {matchExpressions: [{key: tier, operator: In, values: [dev, prod]}]}",
            "namespaceSelector: {matchLabels: {app: web}}",
        ),
    ];
    for (matching, mismatching) in cases {
        for (field, expected) in [(matching, true), (mismatching, false)] {
            let request = build_annotated_request("ab");
            let all =
                format!("match: {{all: [resources: {{kinds: [Pod]}}, resources: {{{field}}}]}}");
            assert_eq!(matches_rule(&all, &request), expected, "{field}");
            assert_eq!(
                matches_rule(&format!("exclude: {{any: [resources: {{{field}}}]}}"), &request),
                !expected,
                "{field}"
            );
        }
    }
}

#[test]
fn subjects_match_users_groups_and_service_accounts() {
    let bot = set_path(
        build_create_request(build_pod()),
        "/userInfo",
        json!({"username": "system:serviceaccount:ci:bot"}),
    );
    let cases = [
        ("kind: User, name: ann", true),
        ("kind: Group, name: staff", true),
        ("kind: ServiceAccount, namespace: ci, name: '*'", false),
    ];
    for (subject, is_ann) in cases {
        let rule = format!("exclude: {{subjects: [{{{subject}}}]}}");
        assert_eq!(
            (matches_rule(&rule, &build_create_request(build_pod())), matches_rule(&rule, &bot)),
            (!is_ann, is_ann),
            "{subject}"
        );
    }
}

#[test]
fn kinds_match_groups_versions_and_subresources() {
    let build_request = |resource: Value, subresource: &str, kind: &str, operation: &str| {
        let parent_kind = if resource["resource"] == "pods" { "Pod" } else { "Deployment" };
        let request = set_path(
            set_path(build_create_request(build_pod()), "/resource", resource),
            "/subResource",
            subresource,
        );
        let request = set_path(request, "/parentKind", parent_kind);
        set_path(set_path(request, "/kind/kind", kind), "/operation", operation)
    };
    let pods = json!({"group": "", "version": "v1", "resource": "pods"});
    let requests = [
        build_create_request(build_pod()),
        build_request(pods.clone(), "exec", "PodExecOptions", "CONNECT"),
        build_request(pods.clone(), "status", "Pod", "UPDATE"),
        build_request(pods, "ephemeralcontainers", "Pod", "UPDATE"),
        build_request(
            json!({"group": "apps", "version": "v1", "resource": "deployments"}),
            "scale",
            "Scale",
            "UPDATE",
        ),
    ];
    let cases = [
        ("Pod", "y..y."),
        ("v1/Pod", "y..y."),
        ("v2/Pod", "....."),
        ("other.io/v1/Pod", "....."),
        ("Pod/exec", ".y..."),
        ("Pod.status", "..y.."),
        ("Pod/*", "yyyy."),
        ("apps/*/Deployment/scale", "....y"),
        ("StatefulSet/scale", "....."),
        ("*/*", "yyyyy"),
    ];
    for (kind, expected) in cases {
        let rule = format!("match: {{resources: {{kinds: ['{kind}']}}}}");
        let actual: String = requests
            .iter()
            .map(|request| if matches_rule(&rule, request) { 'y' } else { '.' })
            .collect();
        assert_eq!(actual, expected, "{kind}");
    }
}

#[test]
fn deletion_matches_only_rules_that_name_delete() {
    let delete = set_path(
        set_path(build_update_request(build_pod(), build_pod()), "/object", Value::Null),
        "/operation",
        "DELETE",
    );
    assert!(!matches_rule("{}", &delete));
    assert!(matches_rule(
        "match: {resources: {kinds: [Pod], operations: [DELETE], selector: {matchLabels: {app: web}}}}",
        &delete
    ));
    assert!(matches_rule(
        "preconditions: [{key: '{{ request.operation }}', operator: Equals, value: DELETE}]",
        &delete
    ));
}

#[test]
fn removing_label_does_not_bypass_rule() {
    let rule = "match: {resources: {kinds: [Pod], selector: {matchLabels: {app: web}}}}";
    let unlabelled = set_path(build_pod(), "/metadata/labels", Value::Null);
    assert!(matches_rule(rule, &build_update_request(build_pod(), unlabelled.clone())));
    assert!(!matches_rule(rule, &build_update_request(unlabelled.clone(), unlabelled)));
}

#[test]
fn pod_rule_evaluates_workload_templates() {
    let message = "{{ request.object.metadata.[name, labels.app] }} {{ request.object.spec.containers[0].name }} {{ images.containers.proxy.tag }}";
    let selector = json!({"matchLabels": {"app": "web"}});
    let policy = set_path(
        build_message_policy(json!([]), message),
        "/spec/rules/0/match/resources/selector",
        selector,
    );
    for kind in ["Deployment", "CronJob"] {
        assert_eq!(
            evaluate_rule(&policy, &build_create_request(build_workload(kind, build_pod()))),
            build_violation(r#"["owner","web"] main latest"#)
        );
        assert_eq!(
            evaluate_rule(
                &policy,
                &build_create_request(build_workload(
                    kind,
                    set_path(build_pod(), "/metadata/labels/app", "db")
                ))
            ),
            None
        );
    }
    let old = build_workload("Deployment", build_pod());
    assert_eq!(
        evaluate_rule(
            &policy,
            &build_update_request(old.clone(), set_path(old.clone(), "/spec/replicas", 0))
        ),
        None
    );
    let changed = set_path(old.clone(), "/spec/template/spec/hostPID", true);
    assert!(evaluate_rule(&policy, &build_update_request(old.clone(), changed)).is_some());

    assert!(!matches_rule(
        "exclude: {resources: {names: [debug-*]}}",
        &build_create_request(old.clone())
    ));
    let annotations = json!({"pod-policies.kyverno.io/autogen-controllers": "none"});
    assert_eq!(
        evaluate_rule(
            &set_path(policy, "/metadata/annotations", annotations),
            &build_create_request(old)
        ),
        None
    );
}

#[test]
fn workload_rule_reads_the_workload_object() {
    let policy = build_message_policy(
        json!([]),
        "{{ keys(request.object.spec) }} {{ images.containers.main.path }}",
    );
    let policy =
        set_path(policy, "/spec/rules/0/match/resources/kinds", json!(["Pod", "Deployment"]));
    assert_eq!(
        evaluate_rule(&policy, &build_create_request(build_workload("Deployment", build_pod()))),
        build_violation(r#"["template"] acme/web"#)
    );
}

#[test]
fn request_kinds_include_every_matched_kind() {
    let rule = parse_yaml("match: {resources: {kinds: [Pod], operations: [UPDATE, DELETE]}}");
    let annotations = json!({"pod-policies.kyverno.io/autogen-controllers": "Job"});
    let kinds =
        Policy::compile(&set_path(build_policy(rule), "/metadata/annotations", annotations), &[])
            .unwrap()
            .get_request_kinds();
    let kinds: Vec<_> = kinds
        .iter()
        .map(|(kind, operation)| {
            (kind.kind.as_deref().unwrap(), kind.subresource.as_deref(), *operation)
        })
        .collect();
    let expected = [
        ("Pod", None, Operation::Update),
        ("Pod", None, Operation::Delete),
        ("Pod", Some("ephemeralcontainers"), Operation::Update),
        ("Job", None, Operation::Update),
    ];
    assert_eq!(kinds, expected);
}

#[test]
fn exempts_requests_needed_for_cluster_startup() {
    let rule = "{match: {resources: {kinds: ['*']}}, context: [{name: a, apiCall: {service: {url: 'https://scan.tools.svc/'}}}]}";
    assert!(matches_rule(rule, &build_create_request(build_pod())));
    for namespace in ["kube-system", "palisade-system", "tools"] {
        assert!(
            !matches_rule(
                rule,
                &set_path(build_create_request(build_pod()), "/namespace", namespace)
            ),
            "{namespace}"
        );
    }
    assert!(!matches_rule(
        rule,
        &set_path(build_create_request(build_pod()), "/userInfo/groups/0", "system:nodes")
    ));
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"});
    assert!(!matches_rule(rule, &build_create_request(lease.clone())));
    assert!(matches_rule(
        rule,
        &build_create_request(set_path(lease, "/apiVersion", "other.io/v1"))
    ));
}

#[test]
fn allows_finalizer_removal_from_violating_object() {
    let with_finalizer = set_path(build_pod(), "/metadata/finalizers", json!(["a"]));
    let all = build_message_policy(json!([]), "no");
    assert_eq!(
        evaluate_rule(&all, &build_update_request(with_finalizer.clone(), build_pod())),
        Some(Outcome::Skip)
    );
    assert_eq!(
        evaluate_rule(
            &all,
            &build_update_request(
                with_finalizer.clone(),
                set_path(build_pod(), "/spec/hostPID", true)
            )
        ),
        build_violation("no")
    );
    let old_object_policy =
        build_message_policy(json!([]), "{{ request.oldObject.metadata.finalizers[0] }}");
    assert_eq!(
        evaluate_rule(&old_object_policy, &build_update_request(with_finalizer, build_pod())),
        build_violation("a")
    );
}
