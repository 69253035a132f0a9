//! Equality and order across types, and operands that cannot be compared.

use palisade_policy_engine::Outcome;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::harness::*;

fn build_deny_policy(conditions: Value) -> Value {
    build_policy(json!({"validate": {"message": "denied", "deny": {"conditions": conditions}}}))
}

/// Whether the condition is true, or `None` if its operands cannot be compared. The result must be
/// the same for constant operands and for operands from the request.
#[track_caller]
fn compare(key: &Value, operator: &str, value: &Value) -> Option<bool> {
    let request =
        build_create_request(set_path(build_pod(), "/spec/operands", json!([key, value])));
    let from_request =
        [0, 1].map(|index| json!(format!("{{{{ request.object.spec.operands[{index}] }}}}")));
    let [constant, dynamic] = [key, &from_request[0]].map(|key| {
        // A range counts only where the policy wrote it.
        let is_dynamic = *key == from_request[0] && !operator.ends_with("In");
        let value = if is_dynamic { &from_request[1] } else { value };
        let policy = build_deny_policy(json!([{"key": key, "operator": operator, "value": value}]));
        match evaluate_rule(&policy, &request).unwrap() {
            Outcome::Error(message) if message.contains("cannot compare") => None,
            Outcome::Fail(_) => Some(true),
            Outcome::Pass => Some(false),
            other => panic!("{key} {operator} {value}: {other:?}"),
        }
    });
    assert_eq!(constant, dynamic, "{key} {operator} {value}");
    constant
}

/// Each case is a key, an operator, a value and the expected result, which is null for an error.
#[track_caller]
fn assert_results(cases: &str) {
    for case in parse_yaml(cases).as_array().unwrap() {
        let actual = compare(&case[0], case[1].as_str().unwrap(), &case[2]);
        assert_eq!(actual, case[3].as_bool(), "{case}");
    }
}

#[test]
fn suffix_m_is_a_quantity_unless_the_other_operand_is_a_duration() {
    assert_results(
        r#"
        - [250m, GreaterThan, 4, false]
        - [4, GreaterThan, 250m, true]
        - [4500m, GreaterThan, 4, true]
        - [250m, Equals, 0.25, true]
        - [1m, Equals, 60, false]
        - [2000m, Equals, "2", true]
        - [[250m, 1], AllIn, 0.1-2, true]
        - [1, AnyIn, 100m-2, true]
        - [2000m, AnyIn, [1, 2], true]
        - [90m, GreaterThan, 1h, true]
        - [5m, DurationGreaterThan, 60, true]
        - ["90", DurationGreaterThan, 1m, true]
        - [45m, AnyIn, 30m-2h, true]
        - [60, AnyIn, 30m-2h, false]
        "#,
    );
}

#[test]
fn strings_without_a_unit_are_equal_only_as_text() {
    assert_results(
        r#"
        - ["7", Equals, 7, true]
        - ["7.0", Equals, 7, true]
        - ["2.20", Equals, "2.2", false]
        - ["007", Equals, "7", false]
        - ["1e3", Equals, "1000", false]
        - ["2.20", AnyIn, ["2.2"], false]
        - ["2.20", AnyIn, [2.2], true]
        - [2Gi, AnyIn, [2048Mi], true]
        - ["false", Equals, false, true]
        - [http, Equals, 80, false]
        - ["", Equals, true, false]
        - ["", NotEquals, [a], true]
        - [9007199254740993, Equals, 9007199254740992, false]
        - ["1.00000000000000000000000000000000000000000", AnyIn, [1], true]
        - [v1.10.0, GreaterThan, 1.9.0, true]
        "#,
    );
}

#[test]
fn operands_of_unrelated_types_are_an_error() {
    assert_results(
        r#"
        - [[a], GreaterThan, 0, null]
        - [unknown, LessThan, 1, null]
        - ["NaN", GreaterThan, 0, null]
        - ["", GreaterThan, 1Gi, null]
        - [true, GreaterThanOrEquals, 0, null]
        - [1Gi, LessThan, 1h, null]
        - [latest, LessThan, 1.2.3, null]
        - [1Gi, DurationLessThan, 1h, null]
        - [[a], Equals, 0, null]
        - [{a: b}, NotEquals, passed, null]
        - [unknown, Equals, false, null]
        - [1, Equals, true, null]
        - [http, AnyIn, 1-1023, null]
        - [[[SYS_ADMIN]], AnyIn, [SYS_ADMIN], null]
        - [[{level: high}], AllNotIn, [high], null]
        - [[{level: high}, high], AnyIn, [high], true]
        - [[{level: high}], AnyIn, [high, {level: low}], false]
        "#,
    );
}

#[test]
fn comparison_error_names_types_only_and_follows_the_failure_policy() {
    let policy = build_policy(parse_yaml(
        r#"
        context: [{name: reply, apiCall: {urlPath: /api}}]
        validate: {deny: {conditions: {any: [{key: "{{ reply }}", operator: GreaterThan, value: 0}]}}}
        "#,
    ));
    let expected = "policy p, rule r: validate.deny.conditions.any[0]: GreaterThan cannot compare a \
                    string in key with a number in value";
    let evaluate = |failure_policy: &str| {
        let policy = set_path(policy.clone(), "/spec/failurePolicy", failure_policy);
        let result = MockClient::from_reply("hunter2".into())
            .evaluate(&[policy], &build_create_request(build_pod()));
        (result.denial, result.warnings)
    };
    assert_eq!(evaluate("Fail"), (Some(expected.to_owned()), vec![]));
    assert_eq!(evaluate("Ignore"), (None, vec![expected.to_owned()]));
}

#[test]
fn comparison_error_does_not_hide_a_later_violation() {
    let exceeds_limit = |key: &str| json!({"key": key, "operator": "GreaterThan", "value": 5});
    let sizes = ["{{ request.object.spec.sizes[0] }}", "{{ request.object.spec.sizes[1] }}"];
    let each_size = json!({"list": "request.object.spec.sizes", "deny": {"conditions": [exceeds_limit("{{ element }}")]}});
    for policy in [
        build_deny_policy(json!({"any": sizes.map(exceeds_limit)})),
        build_policy(json!({"validate": {"message": "denied", "foreach": [each_size]}})),
    ] {
        let evaluate = |sizes: Value| {
            evaluate_rule(
                &policy,
                &build_create_request(set_path(build_pod(), "/spec/sizes", sizes)),
            )
        };
        assert_eq!(evaluate(json!(["large", 9])), build_violation("denied"));
        assert!(expect_error(evaluate(json!(["large", 1]))).contains("cannot compare"));
        assert_eq!(evaluate(json!([1, 1])), Some(Outcome::Pass));
    }
}

#[test]
fn default_of_another_type_is_unequal_and_not_an_error() {
    let key = "{{ request.object.spec.hostPID || 'unset' }}";
    for (operator, value) in [("Equals", json!(true)), ("AnyIn", json!([true]))] {
        let policy = build_deny_policy(json!([{"key": key, "operator": operator, "value": value}]));
        let evaluate = |field: Value| {
            evaluate_rule(
                &policy,
                &build_create_request(set_path(build_pod(), "/spec/hostPID", field)),
            )
        };
        assert_eq!(evaluate(Value::Null), Some(Outcome::Pass));
        assert_eq!(evaluate(true.into()), build_violation("denied"));
        assert!(
            expect_error(evaluate("on".into())).contains("a string in key with a boolean in value")
        );
    }
}

/// Operands from few enough values that many pairs are equal.
fn generate_operand() -> impl Strategy<Value = Value> {
    let samples = parse_yaml(
        r#"[true, false, "true", "", abc, 1.2.3, 1.10.0, [1], [1.0], ["1"], {a: 1}, 1e40, "1e40"]"#,
    );
    prop_oneof![
        prop::sample::select(samples.as_array().unwrap().clone()),
        prop::sample::select(vec![0.0, 0.06, 1.0, 60.0]).prop_map(Value::from),
        prop::sample::select(vec![-1, 0, 1, 60, 1000, 1024, 3600]).prop_map(Value::from),
        "(0|1|1\\.0|60|1000)(|m|s|h|k|Ki)".prop_map(Value::from),
        "(1|60)(|m|h)".prop_map(Value::from),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn equality_is_symmetric_and_agrees_with_negation_and_membership(left in generate_operand(), right in generate_operand()) {
        let is_equal = compare(&left, "Equals", &right);
        let is_unequal = is_equal.map(|is_equal| !is_equal);
        prop_assert_eq!(compare(&right, "Equals", &left), is_equal);
        prop_assert_eq!(compare(&left, "NotEquals", &right), is_unequal);
        prop_assert_eq!(compare(&json!([left]), "AnyIn", &json!([right])), is_equal);
        prop_assert_eq!(compare(&json!([left]), "AllNotIn", &json!([right])), is_unequal);
    }

    #[test]
    fn order_is_antisymmetric_and_agrees_with_equality(left in generate_operand(), right in generate_operand(), prefix in "(Duration)?") {
        let test = |left, operator: &str, right| compare(left, &format!("{prefix}{operator}"), right);
        let is_greater = test(&left, "GreaterThan", &right);
        let is_less = test(&left, "LessThan", &right);
        prop_assert_eq!(test(&right, "LessThan", &left), is_greater);
        prop_assert_eq!(test(&left, "LessThanOrEquals", &right), is_greater.map(|holds| !holds));
        prop_assert_eq!(is_less.is_some(), is_greater.is_some());
        prop_assert!(is_greater != Some(true) || is_less == Some(false));
        if prefix.is_empty() && is_greater == Some(true) {
            prop_assert_eq!(compare(&left, "Equals", &right), Some(false));
        }
    }
}
