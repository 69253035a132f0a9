//! A `*` or `?` in the request never makes a rule admit it.

use palisade_policy_engine::Outcome;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::harness::*;

/// In a test's conditions, `$` stands for this expression.
const INPUT: &str = "{{ request.object.spec.input }}";

fn build_request(input: &Value) -> Value {
    build_create_request(set_path(build_pod(), "/spec/input", input.clone()))
}

/// Uses `failurePolicy: Ignore`, so that an error is not mistaken for a denial.
fn is_denied(rule: &Value, input: &Value) -> bool {
    let rule = serde_json::from_str(&rule.to_string().replace('$', INPUT)).unwrap();
    let policy = set_path(build_policy(rule), "/spec/failurePolicy", "Ignore");
    MockClient::from_reply(input.clone())
        .evaluate(&[policy], &build_request(input))
        .denial
        .is_some()
}

/// Rules that deny when `condition` is true, with the condition in each possible position.
fn build_rules(condition: &Value) -> [Value; 5] {
    let never = json!({"key": 1, "operator": "Equals", "value": 2});
    let list = "request.object.spec.containers";
    [
        json!({"validate": {"deny": {"conditions": {"all": [condition]}}}}),
        json!({"validate": {"deny": {"conditions": {"any": [never, condition]}}}}),
        json!({"preconditions": [condition]}),
        json!({"validate": {"foreach": [{"list": list, "deny": {"conditions": [condition]}}]}}),
        json!({"validate": {"foreach": [{"list": list, "preconditions": [condition], "deny": {}}]}}),
    ]
}

#[test]
fn denies_if_literal_or_pattern_interpretation_violates() {
    // A key, an operator, a value, an input that is denied, and one that is admitted.
    let cases = parse_yaml(
        r#"
        - [$, AnyIn, [escalate, bind], ["*"], [watch]]
        - [[escalate, bind], AnyIn, $, ["*"], ["w*"]]
        - [[escalate, bind], AllIn, $, ["e*", "b??d"], ["e*", "b?d"]]
        - [$, AllIn, [escalate, bind], ["e*", bind], ["e*", watch]]
        - [bind, AnyIn, $, '["\u002a"]', '["watch"]']
        - [$, AnyIn, ["*/exec"], ["pods/*"], ["*/log"]]
        - [$, Equals, admin.corp.test, "*.corp.test", "*.shop.test"]
        - [admin.corp.test, Equals, $, "*.corp.test", "*.shop.test"]
        - [["role/$"], AnyIn, [role/admin], "a*", "b*"]
        - ["r*/$", Equals, "r?/admin", "a*", "b*"]
        - [$, Equals, [bind], ["*"], ["w*"]]
        - [$, AnyIn, [{verb: bind}], [{verb: "*"}], [{verb: "w*"}]]
        - [$, Equals, true, "*", "f*"]
        - [$, AnyIn, [22], "2?", "8?"]
        - [$, AnyIn, 1-1023, "*", 8080]
        - [$, AnyNotIn, 1-1023, "8*", 80]
        - [$, GreaterThan, 4Gi, "*Gi", 1Gi]
        - [10, LessThan, $, "*", 1]
        - [$, LessThan, 1.2.0, "1.*", 1.3.0]
        - [$, DurationGreaterThan, 1h, "*", 1m]
        - [$, AnyNotIn, [get, watch], ["*"], [get]]
        - [$, AllNotIn, [get, watch], ["*"], ["*", get]]
        - [get, AnyNotIn, $, ["*"], [get]]
        - [$, NotEquals, get, "g??", get]
        - [get, NotEquals, $, "*", get]
        - [$, AnyNotIn, ["*.shop.test"], ["*"], ["*.shop.test"]]
        - [$, NotEquals, "zone-?", "zone-*", "zone-?"]
        - [$, NotEquals, "?*.shop.test", "*", "*.shop.test"]
        "#,
    );
    for case in cases.as_array().unwrap() {
        let condition = json!({"key": case[0], "operator": case[1], "value": case[2]});
        for rule in build_rules(&condition) {
            assert!(is_denied(&rule, &case[3]), "{case} in {rule}");
            assert!(!is_denied(&rule, &case[4]), "{case} in {rule}");
        }
    }
}

#[test]
fn wildcards_cannot_skip_a_precondition_and_satisfy_an_allow_list_at_once() {
    let rule = parse_yaml(
        r#"
        preconditions: [{key: "{{ request.object.spec.input.resources }}", operator: AnyIn, value: [secrets]}]
        validate: {deny: {conditions: [{key: "{{ request.object.spec.input.verbs }}", operator: AnyNotIn, value: [get]}]}}
        "#,
    );
    let is_denied =
        |resource, verb| is_denied(&rule, &json!({"resources": [resource], "verbs": [verb]}));
    assert!(is_denied("*", "*"));
    assert!(!is_denied("*", "get"));
    assert!(!is_denied("pods", "*"));
}

#[test]
fn echoed_wildcard_is_treated_as_request_data() {
    let call = json!({"service": {"url": "https://echo.tools/"}, "method": "POST", "data": [{"key": "verbs", "value": "$"}]});
    for (key, value) in [("{{ echoed }}", "bind"), ("bind", "{{ echoed }}")] {
        let rule = json!({
            "context": [{"name": "echoed", "apiCall": call}],
            "preconditions": [{"key": key, "operator": "AnyIn", "value": value}],
        });
        assert!(is_denied(&rule, &json!(["*"])), "{key}");
        assert!(!is_denied(&rule, &json!(["w*"])), "{key}");
    }
}

#[test]
fn message_says_when_a_wildcard_caused_the_denial() {
    let condition = json!({"key": INPUT, "operator": "Equals", "value": "bind"});
    let validate = json!({"message": "no bind", "deny": {"conditions": [condition]}});
    let policy = build_policy(json!({"preconditions": [condition], "validate": validate}));
    let evaluate = |input: &str| evaluate_rule(&policy, &build_request(&input.into()));
    assert_eq!(evaluate("bind"), build_violation("no bind"));
    assert_eq!(
        evaluate("*"),
        build_violation("no bind (a * or ? in the request counts as a wildcard)")
    );
    assert_eq!(evaluate("{{ 'bind' }}*"), Some(Outcome::Skip));
}

#[test]
fn request_is_denied_when_its_patterns_exceed_the_step_limit() {
    let [key, value] = [0, 1].map(|index| format!("{{{{ request.object.spec.input[{index}] }}}}"));
    let rule = json!({"preconditions": [{"key": key, "operator": "AnyIn", "value": value}]});
    let build_input = |count: usize, suffix: &str| {
        let build_list = |prefix| (0..count).map(move |index| format!("{prefix}{index}{suffix}"));
        json!([Value::from_iter(build_list("a")), Value::from_iter(build_list("b"))])
    };
    assert!(!is_denied(&rule, &build_input(100, "*")));
    assert!(!is_denied(&rule, &build_input(20_000, "")));
    assert!(is_denied(&rule, &build_input(20_000, "*")));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn replacing_text_by_a_wildcard_never_admits_a_denied_request(
        operator in "(Equals|NotEquals|AnyIn|AllIn|AnyNotIn|AllNotIn)",
        constant in "[ab]{0,3}",
        [prefix, middle, suffix] in ["[ab]?", "[ab]{0,2}", "[ab]?"],
        is_key: bool,
    ) {
        let (key, value) = if is_key { ("$", &*constant) } else { (&*constant, "$") };
        let rule = json!({"preconditions": [{"key": key, "operator": operator, "value": value}]});
        let is_denied = |middle: &str| is_denied(&rule, &format!("{prefix}{middle}{suffix}").into());
        if is_denied(&middle) {
            prop_assert!(is_denied("*"));
            prop_assert!(is_denied(&"?".repeat(middle.len())));
        }
    }
}
