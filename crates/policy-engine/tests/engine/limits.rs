//! No policy or object can exhaust the stack or the memory. Tests have Tokio's stack size.

use palisade_policy_engine::{Expression, Json, Outcome};
use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn rejects_deeply_nested_expressions() {
    let input: Json = serde_json::from_str("[[1]]").unwrap();
    for (before, after) in [
        ("(", ")"),
        ("!", ""),
        ("[", "]"),
        ("{a: ", "}"),
        ("abs(", ")"),
        ("", ".a"),
        ("", "[*]"),
        ("[?", "]"),
        ("& ", ""),
    ] {
        let nested =
            |depth| Expression::parse(&format!("{}@{}", before.repeat(depth), after.repeat(depth)));
        for depth in [8, 31, 63, 128, 256] {
            drop(nested(depth).and_then(|expression| expression.search(&input)));
        }
        for depth in [257, 100_000] {
            assert!(
                nested(depth).err().unwrap().to_string().contains("split it"),
                "{before}{after}"
            );
        }
    }
    assert!(
        get_compile_error(&build_message_policy(json!([]), &"{{".repeat(50_000)))
            .contains("nested more than")
    );
}

#[test]
fn rejects_deep_or_large_policy() {
    let deep = (0..100).fold(json!(1), |inner, _| json!([inner]));
    for value in [deep, "a".repeat(1 << 20).into()] {
        let compile_error = get_compile_error(&build_policy(
            json!({"context": [{"name": "a", "variable": {"value": value}}]}),
        ));
        assert!(compile_error.starts_with("spec: the spec exceeds"), "{compile_error}");
    }
}

#[test]
fn longest_entry_chain_does_not_overflow_stack() {
    let build_chain = |length: usize| {
        let link =
            (0..32).fold(json!("{{ `1` || {{ {{ {{ a }} }} }} }}"), |inner, _| json!([inner]));
        let mut context = vec![json!({"name": "a", "variable": {"value": 1}})];
        context
            .resize(length, json!({"name": "a", "variable": {"value": link, "jmesPath": "`1`"}}));
        build_message_policy(context.into(), "{{ a }}")
    };
    assert_eq!(
        evaluate_rule(&build_chain(64), &build_create_request(build_pod())),
        build_violation("1")
    );
    assert!(get_compile_error(&build_chain(65)).contains("at most 64 variables"));
}

#[test]
fn limits_result_size_and_depth() {
    let request = build_annotated_request(&"a".repeat(200_000));
    let doubled = format!("[x]{}", ".[@, @] | @".repeat(14));
    for code in [
        &*doubled,
        "replace_all(x, 'a', x)",
        "join(x, split(x, ''))",
        "regex_replace_all('a{99}', x, x)",
    ] {
        let context = json!([{"name": "x", "variable": {"jmesPath": "request.object.metadata.annotations.x"}}]);
        let error = expect_error(evaluate_rule(
            &build_message_policy(context, &format!("{{{{ {code} }}}}")),
            &request,
        ));
        assert!(error.contains("over 64 MiB"), "{error}");
    }
    let wrap = json!({"name": "a", "variable": {"jmesPath": "[[[[[[[[a]]]]]]]]"}});
    let mut context = vec![json!({"name": "a", "variable": {"value": 1}})];
    context.resize(40, wrap);
    assert!(
        expect_error(evaluate_rule(
            &build_message_policy(context.into(), "{{ a }}"),
            &build_create_request(build_pod())
        ))
        .contains("nested more than")
    );
}

#[test]
fn deep_object_is_an_error_only_if_read() {
    let deep = (0..200).fold(Value::Null, |inner, _| json!([inner]));
    let request = build_create_request(set_path(build_pod(), "/spec/deep", deep));
    assert_eq!(
        evaluate_rule(
            &build_message_policy(json!([]), "{{ request.object.spec.containers[0].name }}"),
            &request
        ),
        build_violation("main")
    );
    assert!(
        expect_error(evaluate_rule(
            &build_message_policy(json!([]), "{{ request.object }}"),
            &request
        ))
        .contains("cannot be parsed")
    );
}

#[test]
fn limits_call_count_of_loop() {
    let policy = build_policy(parse_yaml(
        r#"
        validate:
          foreach:
          - list: request.object.spec.list
            context: [{name: a, apiCall: {urlPath: "/api/{{ elementIndex }}"}}]
            deny: {conditions: [{key: "{{ a }}", operator: Equals, value: 2}]}
        "#,
    ));
    let evaluate = |length| {
        MockClient::from_reply(1.into()).evaluate_rule(
            &policy,
            &build_create_request(set_path(build_pod(), "/spec/list", vec![0; length])),
        )
    };
    assert_eq!(evaluate(256), Some(Outcome::Pass));
    assert!(expect_error(evaluate(257)).contains("over 256 calls"));
}
