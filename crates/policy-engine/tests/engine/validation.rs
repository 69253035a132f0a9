//! An invalid policy is rejected with the path of the invalid field.

use palisade_policy_engine::Policy;
use serde_json::json;

use crate::harness::*;

#[test]
fn rejects_invalid_rule_with_field_path() {
    let cases = parse_yaml(
        r#"
        - [{mutate: {}}, "mutate: unknown field `mutate`"]
        - [{validate: {pattern: {}}}, "validate.pattern: unknown field"]
        - [{validate: {message: a}}, "validate: expected exactly one of deny and foreach"]
        - [{validate: {message: "{{ a.b", deny: {}}}, "validate.message: a {{"]
        - [{validate: {message: "{{ element }}", deny: {}}}, "validate.message: {{ element }}: unknown variable element"]
        - [{validate: {foreach: [{list: "request.[", deny: {}}]}}, "validate.foreach[0].list: {{ request.[ }}: syntax error"]
        - [{match: {any: [{clusterRoles: [a]}]}}, "match.any[0].clusterRoles: unknown field"]
        - [{match: {resources: {kinds: [pods]}}}, "match.resources.kinds[0]: \"pods\" is not a kind"]
        - [{match: {resources: {names: [a]}}}, "match: resources.kinds must list"]
        - [{exclude: {any: [{}]}}, "exclude.any[0]: the filter is empty"]
        - [{exclude: {resources: {selector: {matchLabel: {}}}}}, "exclude.resources.selector.matchLabel: unknown field"]
        - [{preconditions: {none: []}}, "preconditions.none: unknown field"]
        - [{preconditions: [{key: a, operator: Is, value: a}]}, "preconditions[0].operator: unknown operator"]
        - [{preconditions: {any: [{key: a, operator: Equals}]}}, "preconditions.any[0]: missing field `value`"]
        - [{preconditions: [{key: "{{ request.obejct }}", operator: In, value: a}]}, "preconditions[0].key: {{ request.obejct }}: unknown variable request.obejct"]
        - [{preconditions: [{key: a, operator: In, value: ["{{ sha(request) }}"]}]}, "preconditions[0].value[0]: {{ sha(request) }}: unknown function sha"]
        - [{preconditions: [{key: {a: [b, "{{"]}, operator: In, value: a}]}, "preconditions[0].key.a[1]: a {{"]
        - [{validate: {message: "{{ a }}", foreach: [{list: request, deny: {}}]}}, "validate.message: {{ a }}"]
        - [{validate: {foreach: [{list: request, context: [{name: a}], deny: {}}]}}, "validate.foreach[0].context[0]: expected exactly one"]
        - [{validate: {foreach: [{list: request, foreach: [{list: request, preconditions: [1]}]}]}}, "validate.foreach[0].foreach[0].preconditions[0]: invalid type"]
        - [{exclude: {all: [{resources: {selector: {matchExpressions: [{key: a, operator: In}]}}}]}}, "exclude.all[0].resources.selector.matchExpressions[0].values: "]
        - [{context: [{name: a, apiCall: {urlPath: /api, default: ["{{"]}}]}, "context[0].apiCall.default[0]: a {{"]
        - [{context: [{name: a, imageRegistry: {}}]}, "context[0].imageRegistry: unknown field"]
        - [{context: [{name: request, variable: {value: 1}}]}, "context[0].name: "]
        - [{context: [{name: a, variable: {jmesPath: a}}]}, "context[0].variable.jmesPath: {{ a }}: unknown variable a"]
        - [{context: [{name: a, variable: {jmesPath: "keys(@)"}}]}, "context[0].variable.jmesPath: {{ keys(@) }}: the expression must start"]
        "#,
    );
    for case in cases.as_array().unwrap() {
        let compile_error = get_compile_error(&build_policy(case[0].clone()));
        assert!(
            compile_error.starts_with(&format!("spec.rules[0].{}", case[1].as_str().unwrap())),
            "{compile_error}"
        );
    }
}

#[test]
fn rejects_invalid_call_with_field_path() {
    let cases = parse_yaml(
        r#"
        - [{url: "https://{{ request.name }}/a"}, "url: the scheme, the host"]
        - [{url: "https://a.b{{ request.name }}"}, "url: the scheme, the host"]
        - [{url: "https://a.b:{{ request.name }}/"}, "url: the scheme, the host"]
        - [{url: "{{ request.name }}://a.b/"}, "url: the scheme, the host"]
        - [{url: "https://u:p@a.b/"}, "url: a URL cannot contain credentials"]
        - [{url: "ftp://a.b/"}, "url: expected the format"]
        - [{url: "https://a.b:99999/"}, "url: expected the format"]
        - [{url: "http://a.b/", auth: {type: token}}, "auth: credentials require"]
        - [{url: "https://a.b/", auth: {type: mTLS}}, "auth: basic and mTLS need"]
        - [{url: "https://a.b/", auth: {type: basic, secretName: ../a}}, "auth: secretName"]
        - [{url: "https://a.b/", data: [{key: a, value: 1}]}, "data: a GET sends no data"]
        - [{url: "https://a.b/", headers: [{key: Host, value: a}]}, "headers[0].key: "]
        - [{url: "https://a.b/", timeout: "5"}, "timeout: "]
        - [{url: "https://a.b/", retries: 6}, "retries: "]
        - [{url: "https://a.b/", caBundle: LS0t}, "caBundle: no certificate found"]
        - [{url: "https://a.b/", caBundle: {cert: null}}, "caBundle: invalid type: map, expected a string; if the value starts with {{"]
        "#,
    );
    for case in cases.as_array().unwrap() {
        let compile_error = get_compile_error(&build_policy(
            json!({"context": [{"name": "a", "apiCall": {"service": case[0]}}]}),
        ));
        let expected =
            format!("spec.rules[0].context[0].apiCall.service.{}", case[1].as_str().unwrap());
        assert!(compile_error.starts_with(&expected), "{compile_error}");
    }
}

#[test]
fn service_url_has_the_path_of_its_field() {
    let context = json!([{"name": "a", "apiCall": {"service": {"url": "https://a.b/c"}}}]);
    let foreach = json!([{"list": "request", "context": context, "deny": {}}]);
    let policy = build_policy(json!({"validate": {"foreach": foreach}}));
    let policy = Policy::compile(&policy, &[]).unwrap();
    let fields: Vec<_> = policy.iter_service_urls().map(|(field, _)| field).collect();
    assert_eq!(fields, ["spec.rules[0].validate.foreach[0].context[0].apiCall.service.url"]);
}

#[test]
fn rejects_background_only_if_true() {
    let background = |value: bool| set_path(build_policy(json!({})), "/spec/background", value);
    assert!(get_compile_error(&background(true)).starts_with("spec.background: "));
    assert!(evaluate_rule(&background(false), &build_create_request(build_pod())).is_some());
}
