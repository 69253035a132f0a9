//! The operators, and the sources whose wildcards are interpreted.

use palisade_policy_engine::Outcome;
use serde_json::{Value, json};

use crate::harness::*;

fn evaluate_conditions(conditions: Value, request: &Value) -> bool {
    let context = parse_yaml(
        r#"
        - {name: map, configMap: {name: allowed}}
        - {name: x, variable: {jmesPath: request.object.metadata.annotations.x}}
        "#,
    );
    let policy =
        build_policy(json!({"context": context, "validate": {"deny": {"conditions": conditions}}}));
    match evaluate_rule(&policy, request) {
        Some(Outcome::Fail(_)) => true,
        Some(Outcome::Pass) => false,
        other => panic!("{other:?}"),
    }
}

fn build_condition(key: impl Into<Value>, operator: &str, value: impl Into<Value>) -> Value {
    json!([{"key": key.into(), "operator": operator, "value": value.into()}])
}

#[test]
fn operators_return_documented_results() {
    let cases = parse_yaml(
        r#"
        - [abc, Equals, "a*", true]
        - ["a*", Equals, abc, false]
        - ["123", Equals, "?*", true]
        - [1Gi, Equals, 1024Mi, true]
        - [1h, Equals, 60m, true]
        - [1h, Equals, 3600, true]
        - [3, Equals, "3", true]
        - [true, Equals, "true", true]
        - [[1, {a: b}], Equals, [1.0, {a: b}], true]
        - [abc, NotEquals, "a?c", false]
        - [abc, NotEquals, 1, true]
        - [[a, b], AnyIn, [b, c], true]
        - [[a, b], AllIn, [b, c], false]
        - [[a, b], AnyNotIn, [b, c], true]
        - [[a, b], AllNotIn, [b, c], false]
        - [[a, b], In, [a, b, c], true]
        - [[a, b], NotIn, [a], true]
        - [[], AnyNotIn, [a], false]
        - [[], AllIn, [a], true]
        - [80, AnyIn, ["80"], true]
        - [b, AnyIn, '["a", "b*"]', true]
        - [[80, 443], AllIn, 1-1023, true]
        - [[80, 8080], AnyNotIn, 1-1023, true]
        - [200Mi, AnyIn, 100Mi-1Gi, true]
        - [b, AnyIn, a-c, false]
        - [2, GreaterThan, "1.5", true]
        - [500m, LessThan, "1", true]
        - [1Gi, GreaterThanOrEquals, 1G, true]
        - ["1e30", GreaterThan, 1Gi, true]
        - ["1000000000000E", GreaterThan, 500m, true]
        - [90s, LessThanOrEquals, 1m, false]
        - [1.10.0, GreaterThan, 1.9.0, true]
        - [2h, DurationGreaterThan, 3600, true]
        - [60, DurationLessThanOrEquals, 1m, true]
        "#,
    );
    for case in cases.as_array().unwrap() {
        let condition =
            build_condition(case[0].clone(), case[1].as_str().unwrap(), case[2].clone());
        assert_eq!(
            evaluate_conditions(condition, &build_create_request(build_pod())),
            case[3],
            "{case}"
        );
    }
}

#[test]
fn any_and_all_are_both_required_and_short_circuit() {
    let [true_condition, false_condition, failing_condition] = [
        build_condition(1, "Equals", 1),
        build_condition(1, "Equals", 2),
        build_condition("{{ x }}", "Equals", 1),
    ]
    .map(|conditions| conditions[0].clone());
    let evaluate_conditions =
        |conditions| evaluate_conditions(conditions, &build_create_request(build_pod()));
    assert!(evaluate_conditions(
        json!({"any": [false_condition, true_condition, failing_condition], "all": [true_condition]})
    ));
    assert!(!evaluate_conditions(
        json!({"any": [true_condition], "all": [false_condition, failing_condition]})
    ));
    assert!(!evaluate_conditions(json!({"any": [false_condition], "all": [true_condition]})));
}

#[test]
fn request_wildcard_does_not_satisfy_allow_list() {
    assert!(!evaluate_conditions(
        build_condition("{{ x }}", "AnyNotIn", json!(["red", "blue"])),
        &build_annotated_request("red")
    ));
    assert!(evaluate_conditions(
        build_condition("{{ x }}", "AnyNotIn", json!(["red", "blue"])),
        &build_annotated_request("*")
    ));
    let values = parse_yaml(
        r#"
        - "{{ request.object.metadata.annotations.x }}"
        - "{{ x }}"
        - "r{{ trim_prefix(x, 'r') }}"
        - ["{{ x }}", blue]
        - "{{ split(x, ',') }}"
        - "{{ to_lower('{{ x }}') }}"
        - "{{ values(request.object.metadata.annotations) }}"
        - "{{ map(&'{{ x }}', `[1]`) }}"
        "#,
    );
    for value in values.as_array().unwrap() {
        assert!(
            !evaluate_conditions(
                build_condition("red", "AnyNotIn", value.clone()),
                &build_annotated_request("red")
            ),
            "{value}"
        );
        assert!(
            evaluate_conditions(
                build_condition("red", "AnyNotIn", value.clone()),
                &build_annotated_request("*")
            ),
            "{value}"
        );
        assert!(
            evaluate_conditions(
                build_condition("red", "AnyIn", value.clone()),
                &build_annotated_request("*")
            ),
            "{value}"
        );
    }
    assert!(evaluate_conditions(
        build_condition("red", "NotEquals", "{{ x }}"),
        &build_annotated_request("r??")
    ));
    assert!(!evaluate_conditions(
        build_condition(5, "AnyIn", "{{ x }}"),
        &build_annotated_request("1-9")
    ));
}

#[test]
fn policy_and_config_map_wildcards_are_patterns() {
    assert!(evaluate_conditions(
        build_condition("red-1", "Equals", "{{ x }}-*"),
        &build_annotated_request("red")
    ));
    assert!(evaluate_conditions(
        build_condition("red-1", "NotEquals", "{{ x }}-*"),
        &build_annotated_request("*")
    ));
    for value in
        ["{{ map.data.registries }}", r#"{{ map.data."{{ x }}" }}"#, "{{ lookup(map.data, x) }}"]
    {
        assert!(
            evaluate_conditions(
                build_condition("ghcr.io/a", "AnyIn", value),
                &build_annotated_request("shop")
            ),
            "{value}"
        );
        assert!(
            !evaluate_conditions(
                build_condition("evil.io/a", "AnyIn", value),
                &build_annotated_request("shop")
            ),
            "{value}"
        );
    }
}

#[test]
fn reply_wildcards_are_trusted_unless_request_sent_one() {
    let policy = build_policy(parse_yaml(
        r#"
        context:
        - name: passed
          apiCall:
            service: {url: "https://a.b/"}
            method: POST
            data: [{key: x, value: "{{ request.object.metadata.annotations.x }}"}]
        validate: {deny: {conditions: [{key: red, operator: AnyNotIn, value: "{{ passed }}"}]}}
        "#,
    ));
    let evaluate = |sent, reply| {
        MockClient::from_reply(json!([reply]))
            .evaluate_rule(&policy, &build_annotated_request(sent))
    };
    assert_eq!(evaluate("a", "r*"), Some(Outcome::Pass));
    assert_eq!(evaluate("*", "red"), Some(Outcome::Pass));
    assert_eq!(evaluate("*", "*"), build_violation("the rule's deny conditions are true"));
    let escaped_wildcard = r#"["\u002a"]"#;
    let echoed = MockClient::from_reply(json!(escaped_wildcard))
        .evaluate_rule(&policy, &build_annotated_request(escaped_wildcard));
    assert_eq!(echoed, build_violation("the rule's deny conditions are true"));
}

#[test]
fn nested_loops_skip_missing_lists() {
    let policy = build_policy(parse_yaml(
        r#"
        validate:
          message: "{{ element0.name }} port {{ elementIndex1 }}"
          foreach:
          - list: request.object.spec.[initContainers, containers][]
            foreach:
            - list: element.ports
              deny:
                conditions:
                - {key: "{{ element.hostPort || `0` }}", operator: NotEquals, value: 0, message: "on the host"}
        "#,
    ));
    let ports =
        |ports| build_create_request(set_path(build_pod(), "/spec/containers/1/ports", ports));
    assert_eq!(evaluate_rule(&policy, &build_create_request(build_pod())), Some(Outcome::Skip));
    assert_eq!(evaluate_rule(&policy, &ports(json!([{"name": "a"}]))), Some(Outcome::Pass));
    assert_eq!(
        evaluate_rule(&policy, &ports(json!([{}, {"hostPort": 80}]))),
        build_violation("proxy port 1; on the host")
    );
}
