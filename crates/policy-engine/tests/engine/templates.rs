//! Rendering of `{{ }}` templates. Inserted data is never evaluated.

use palisade_policy_engine::{Expression, Json, Policy};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::harness::*;

fn build_context() -> Value {
    json!([{"name": "x", "variable": {"jmesPath": "request.object.metadata.annotations.x"}}])
}

/// Returns the JSON that `template` renders, captured from the body of a call.
fn render_template(template: impl Into<Value>, request: &Value) -> Result<Value, String> {
    let call = json!({"urlPath": "/api", "method": "POST", "data": [{"key": "rendered", "value": template.into()}]});
    let context = json!([build_context()[0], {"name": "sent", "apiCall": call}]);
    let client = MockClient::from_reply(1.into());
    let outcome = client.evaluate_rule(&build_message_policy(context, "{{ sent }}"), request);
    let call = client.get_calls().pop().ok_or_else(|| expect_error(outcome))?;
    Ok(serde_json::from_slice::<Value>(&call.body.unwrap()).unwrap()["rendered"].take())
}

#[test]
fn single_expression_keeps_its_type_and_others_are_interpolated() {
    let cases = parse_yaml(
        r#"
        - ["{{ length(x) }}", 3]
        - ["{{ length(x) }}\n", 3]
        - ["n={{ length(x) }} {{ [x] }}", 'n=3 ["app"]']
        - ['{{ x.missing || "" }}', ""]
        - ["{{ {a: {b: x}} }}", {a: {b: app}}]
        - ["{{{a: {b: x}}}}", {a: {b: app}}]
        - ['{{ `{"a": {"b": "}}"}}` }}', {a: {b: "}}"}}]
        - ['\{{ x }} {"a":{{ length(x) }}}', '{{ x }} {"a":3}']
        - [{"{{ x }}": ["{{ x }}", 1]}, {app: [app, 1]}]
        - ["{{ request.object.metadata.labels.{{ x }} }}", web]
        - ['{{ request.object.metadata.labels."{{ x }}" }}', web]
        - ["{{ request.object.spec.containers[{{ subtract(length(x), `2`) }}].name }}", proxy]
        - ["{{ request.object.spec.containers[?name != '{{ x }}-1'].name }}", [main, proxy]]
        - ['{{ `[{{ length(x) }}, "{{ x }}!"]` }}', [3, app!]]
        - ["{{ length({{ keys(images.containers) }}) }}", 2]
        "#,
    );
    for case in cases.as_array().unwrap() {
        assert_eq!(
            render_template(case[0].clone(), &build_annotated_request("app")).as_ref(),
            Ok(&case[1]),
            "{case}"
        );
    }
}

#[test]
fn splits_image_references() {
    let render_parts = |image: &str| {
        let request =
            build_create_request(set_path(build_pod(), "/spec/containers/0/image", image));
        render_template("{{ join(' ', images.containers.main.[registry, path, name, tag, digest, reference]) }}", &request).unwrap()
    };
    assert_eq!(render_parts("nginx"), "docker.io nginx nginx latest  docker.io/nginx:latest");
    assert_eq!(
        render_parts("r.io:5000/a/b:1@sha256:f"),
        "r.io:5000 a/b b 1 sha256:f r.io:5000/a/b@sha256:f"
    );
}

#[test]
fn null_error_names_the_expression() {
    let error =
        render_template("a{{ request.object.spec.hostPID }}", &build_create_request(build_pod()))
            .unwrap_err();
    assert!(error.contains("{{ request.object.spec.hostPID }} is null"), "{error}");
    assert_eq!(
        render_template(
            "{{ request.object.spec.hostPID || `false` }}",
            &build_create_request(build_pod())
        ),
        Ok(false.into())
    );
}

#[test]
fn denies_even_if_message_cannot_be_rendered() {
    let policy = build_policy(
        json!({"context": build_context(), "validate": {"message": "no {{ x }}!", "deny": {}}}),
    );
    assert_eq!(
        evaluate_rule(&policy, &build_create_request(build_pod())),
        build_violation("no {{ x }}!")
    );
    assert_eq!(
        evaluate_rule(&policy, &build_annotated_request("a\nb")),
        build_violation("no a b!")
    );
}

#[test]
fn braces_in_reply_are_not_evaluated() {
    let policy = build_message_policy(
        json!([{"name": "reply", "apiCall": {"urlPath": "/api"}}]),
        "{{ reply }}",
    );
    let client = MockClient::from_reply("{{ request.name }}".into());
    assert_eq!(
        client.evaluate_rule(&policy, &build_create_request(build_pod())),
        build_violation("{{ request.name }}")
    );
}

fn generate_concatenation(
    words: &'static [&'static str],
    max_count: usize,
) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(words), 0..max_count)
        .prop_map(|words| words.concat())
}

const SYNTAX: &[&str] = &[
    "{{", "}}", "{{ x }}", "{{ x", "{", "}", "\\", "'", "\"", "`", "[", "]", ".", "x", "request",
    " ", "|", "@", "é", "__hole0_", "0", ":", "(", ")", "length",
];

/// Expressions over a request.
fn generate_expression() -> impl Strategy<Value = String> {
    const STEPS: &[&str] = &[
        ".a",
        ".b",
        ".a",
        ".b",
        "[0]",
        "[*]",
        "[]",
        "[1:]",
        ".*",
        "[?a]",
        "[?a == b]",
        ".[a, b]",
        ".{a: b}",
        " | @",
    ];
    let path = generate_concatenation(STEPS, 5).prop_map(|steps| format!("request.object{steps}"));
    path.prop_recursive(2, 6, 2, |inner| {
        let forms = prop::sample::select(
            &[
                "(L || R)",
                "(L && R)",
                "[L, R]",
                "(L == R)",
                "not_null(L, R)",
                "(!L)",
                "length(L[?a] || `[]`)",
                "length([L, R][?b])",
                "length([L][])",
            ][..],
        );
        (forms, inner.clone(), inner, generate_concatenation(STEPS, 3)).prop_map(
            |(form, left, right, steps)| form.replace('L', &left).replace('R', &right) + &steps,
        )
    })
}

fn generate_document() -> impl Strategy<Value = Value> {
    let leaf = prop::sample::select(vec![
        json!(null),
        json!(1),
        json!("s"),
        json!(false),
        json!({}),
        json!({"c": 1}),
    ]);
    leaf.prop_recursive(4, 24, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            (inner.clone(), inner).prop_map(|(a, b)| json!({"a": a, "b": b})),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_template_is_rejected_with_field_path_or_evaluated(text in generate_concatenation(SYNTAX, 12), data in generate_concatenation(SYNTAX, 4)) {
        let policy = build_message_policy(build_context(), &text);
        match Policy::compile(&policy, &[]) {
            Ok(_) => prop_assert!(evaluate_rule(&policy, &build_annotated_request(&data)).unwrap().message().is_some()),
            Err(error) => prop_assert!(error.field.ends_with("conditions[0].key[0]"), "{error}"),
        }
    }

    #[test]
    fn escaped_text_round_trips(text in generate_concatenation(SYNTAX, 12)) {
        prop_assert_eq!(render_template(text.replace("{{", "\\{{"), &build_create_request(build_pod())), Ok(text.into()));
    }

    #[test]
    fn inserted_data_is_never_evaluated(data in generate_concatenation(SYNTAX, 8)) {
        let templates = ["{{ x }}", "{{ '{{ x }}' }}", "{{ {{ x }} }}", "{{ `\"{{ x }}\"` }}", "{{ keys({\"{{ x }}\": x})[0] }}"];
        prop_assert_eq!(render_template(templates, &build_annotated_request(&data)), Ok(vec![data; 5].into()));
    }

    #[test]
    fn field_mask_does_not_change_results(code in generate_expression(), a in generate_document(), b in generate_document()) {
        let request = build_create_request(set_path(set_path(build_pod(), "/a", a), "/b", b));
        let full_request: Json = serde_json::from_value(json!({"request": request})).unwrap();
        let expected = Expression::parse(&format!("[{code}]")).unwrap().search(&full_request).unwrap();
        prop_assert_eq!(render_template(format!("{{{{ [{code}] }}}}"), &request), Ok(json!(expected)));
    }
}
