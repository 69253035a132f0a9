//! The requests that context entries make, and the handling of their failures.

use palisade_api::gate::Method;
use palisade_policy_engine::{Auth, Outcome, Target, Trust};
use serde_json::{Value, json};

use crate::harness::*;

const ANNOTATION: &str = "{{ request.object.metadata.annotations.x }}";

fn build_call_policy(api_call: Value) -> Value {
    build_message_policy(json!([{"name": "reply", "apiCall": api_call}]), "{{ reply }}")
}

fn build_get_policy(url: &str) -> Value {
    build_call_policy(json!({"service": {"url": url}}))
}

#[test]
fn post_sends_typed_data_and_transforms_reply() {
    let context = parse_yaml(
        r#"
        - {name: cert, variable: {value: PEM}}
        - name: failedCount
          apiCall:
            service:
              urlPath: https://scanner.tools:443/validateImages
              caBundle: "{{ cert }}"
              requestType: POST
              data:
              - key: images
                value: "{{ images.[containers, initContainers, ephemeralContainers][].*.reference[] }}"
            jmesPath: "items[?status == 'failed'] | length(@)"
        "#,
    );
    let client = MockClient::from_reply(json!({"items": [{"status": "failed"}, {"status": "ok"}]}));
    assert_eq!(
        client.evaluate_rule(
            &build_message_policy(context, "{{ failedCount }} failed"),
            &build_create_request(build_pod())
        ),
        build_violation("1 failed")
    );
    let [call] = &client.get_calls()[..] else { panic!("{:?}", client.get_calls()) };
    assert_eq!(call.method, Method::Post);
    assert_eq!(
        call.body.as_ref().unwrap(),
        r#"{"images":["ghcr.io/acme/web:1.2","docker.io/nginx:latest"]}"#
    );
    assert_eq!(
        call.target,
        Target::Service { trust: Trust::Bundle("PEM".into()), auth: Auth::TokenForService }
    );
}

#[test]
fn service_account_variables_are_empty_for_other_users() {
    let policy =
        build_get_policy("https://a.b/check?sa={{serviceAccountNamespace}}.{{serviceAccountName}}");
    let client = MockClient::from_reply(true.into());
    client.evaluate_rule(&policy, &build_create_request(build_pod()));
    client.evaluate_rule(
        &policy,
        &set_path(
            build_create_request(build_pod()),
            "/userInfo/username",
            "system:serviceaccount:ci:bot",
        ),
    );
    let queries: Vec<_> =
        client.get_calls().iter().map(|call| call.url.query().unwrap().to_owned()).collect();
    assert_eq!(queries, ["sa=.", "sa=ci.bot"]);
}

#[test]
fn default_auth_sends_token_only_to_verified_service() {
    let auth = |service: Value| {
        let client = MockClient::from_reply(1.into());
        client.evaluate_rule(
            &build_call_policy(json!({"service": service})),
            &build_create_request(build_pod()),
        );
        let Target::Service { auth, .. } = client.get_calls().remove(0).target else { panic!() };
        auth
    };
    assert_eq!(auth(json!({"url": "https://a.b.svc.cluster.local/"})), Auth::TokenForService);
    assert_eq!(auth(json!({"url": "https://a.b/", "auth": {"type": "token"}})), Auth::Token);
    assert_eq!(auth(json!({"url": "http://a.b/"})), Auth::None);
    assert_eq!(auth(json!({"url": "https://scan.vendor.example/"})), Auth::None);
    assert_eq!(auth(json!({"url": "https://a.b/", "insecureSkipVerify": true})), Auth::None);
    let header = json!([{"key": "Authorization", "value": "Key 1"}]);
    assert_eq!(auth(json!({"url": "https://a.b/", "headers": header})), Auth::None);
    let basic = json!({"type": "basic", "secretName": "login"});
    assert_eq!(auth(json!({"url": "https://a.b/", "auth": basic})), Auth::Basic("login".into()));
}

#[test]
fn inserted_value_cannot_change_url_structure() {
    let query = json!([{"key": "r", "value": ANNOTATION}, {"key": "n", "value": "{{ keys(images.containers) }}"}]);
    let policy = build_call_policy(
        json!({"service": {"url": format!("https://a.b/v1/{ANNOTATION}/x?q={ANNOTATION}"), "query": query}}),
    );
    let client = MockClient::from_reply(1.into());
    client.evaluate_rule(&policy, &build_annotated_request("a&b=/../ ?#%"));
    let value = "a%26b%3D%2F..%2F%20%3F%23%25";
    assert_eq!(
        client.get_calls()[0].url.to_string(),
        format!("https://a.b/v1/{value}/x?q={value}&r={value}&n=main&n=proxy")
    );
    for segment in ["..", ".", ""] {
        assert!(
            expect_error(client.evaluate_rule(&policy, &build_annotated_request(segment)))
                .contains("structure of the URL")
        );
    }
    assert_eq!(client.get_calls().len(), 1);
}

#[test]
fn api_path_traversal_is_an_error_despite_default() {
    let policy = build_call_policy(
        json!({"urlPath": format!("/api/v1/namespaces/{ANNOTATION}/pods?labelSelector=a in (b)"), "default": 0}),
    );
    let client = MockClient::from_reply(1.into());
    for traversal in ["kube-system/secrets", "..", ""] {
        assert!(
            expect_error(client.evaluate_rule(&policy, &build_annotated_request(traversal)))
                .contains("structure of the URL")
        );
    }
    assert_eq!(
        client.evaluate_rule(&policy, &build_annotated_request("a?b")),
        build_violation("1")
    );
    assert_eq!(
        client.get_calls()[0].url,
        "/api/v1/namespaces/a%3Fb/pods?labelSelector=a%20in%20(b)"
    );
}

#[test]
fn rejects_newline_in_header_value() {
    let policy = build_call_policy(
        json!({"service": {"url": "https://a.b/", "headers": [{"key": "X-Team", "value": ANNOTATION}]}}),
    );
    let client = MockClient::from_reply(1.into());
    assert!(
        expect_error(client.evaluate_rule(&policy, &build_annotated_request("a\r\nAdmin: 1")))
            .contains("header x-team")
    );
    assert_eq!(
        client.evaluate_rule(&policy, &build_annotated_request("a b")),
        build_violation("1")
    );
    assert_eq!(client.get_calls()[0].headers[0].1, "a b");
}

#[test]
fn loads_entry_lazily_and_once() {
    let rule = parse_yaml(
        r#"
        context:
        - {name: unused, apiCall: {urlPath: /api/unused}}
        - {name: limit, apiCall: {urlPath: /api/limit}}
        preconditions: [{key: "{{ request.name }}", operator: Equals, value: web}]
        validate:
          message: "{{ element.name }} is over {{ limit }}"
          foreach:
          - list: request.object.spec.containers
            deny: {conditions: [{key: "{{ elementIndex }}", operator: GreaterThan, value: "{{ limit }}"}]}
        "#,
    );
    let (client, policy) = (MockClient::from_reply(0.into()), build_policy(rule));
    assert_eq!(
        client.evaluate_rule(&policy, &set_path(build_create_request(build_pod()), "/name", "db")),
        Some(Outcome::Skip)
    );
    assert!(client.get_calls().is_empty());
    assert_eq!(
        client.evaluate_rule(&policy, &build_create_request(build_pod())),
        build_violation("proxy is over 0")
    );
    assert_eq!(client.get_calls().len(), 1);
}

#[test]
fn calls_of_policies_and_elements_run_concurrently() {
    let rule = parse_yaml(
        r#"
        validate:
          message: "{{ element.name }}"
          foreach:
          - list: request.object.spec.containers
            context: [{name: bad, apiCall: {service: {url: "https://a.b/{{ element.name }}"}}}]
            deny: {conditions: [{key: "{{ bad }}", operator: Equals, value: true}]}
        "#,
    );
    let policies =
        ["a", "b"].map(|name| set_path(build_policy(rule.clone()), "/metadata/name", name));
    let mut client = MockClient::new(|call| Ok((call.url.path() == "/proxy").into()));
    // Two calls in sequence would miss the deadline.
    client.delay = DEADLINE * 2 / 3;
    let denial = client.evaluate(&policies, &build_create_request(build_pod())).denial.unwrap();
    assert_eq!(denial, "policy a, rule r: proxy\npolicy b, rule r: proxy");
}

#[test]
fn default_replaces_every_call_failure() {
    let call =
        json!({"service": {"url": "https://a.b/"}, "jmesPath": "length(items)", "default": 7});
    let mut slow_client = MockClient::from_reply(json!({"items": []}));
    assert_eq!(
        slow_client
            .evaluate_rule(&build_call_policy(call.clone()), &build_create_request(build_pod())),
        build_violation("0")
    );
    slow_client.delay = DEADLINE * 2;
    for client in
        [slow_client, MockClient::new(|_| Err("status 500")), MockClient::from_reply(json!("odd"))]
    {
        assert_eq!(
            client.evaluate_rule(
                &build_call_policy(call.clone()),
                &build_create_request(build_pod())
            ),
            build_violation("7")
        );
    }
}

#[test]
fn call_failure_follows_failure_policy_and_never_denies_under_audit() {
    const MESSAGE: &str = "policy p, rule r: context entry reply: calling a.b:8443: status 503";
    let evaluate = |action: &str, failure: &str| {
        let policy = set_path(
            build_get_policy("https://a.b:8443/x?secret=1"),
            "/spec/failurePolicy",
            failure,
        );
        let policy = set_path(policy, "/spec/rules/0/validate/failureAction", action);
        let result = MockClient::new(|_| Err("status 503"))
            .evaluate(&[policy], &build_create_request(build_pod()));
        (result.denial, result.warnings)
    };
    assert_eq!(evaluate("Enforce", "Fail"), (Some(MESSAGE.to_owned()), vec![]));
    assert_eq!(evaluate("Enforce", "Ignore"), (None, vec![MESSAGE.to_owned()]));
    assert_eq!(evaluate("Audit", "Fail"), (None, vec![MESSAGE.to_owned()]));
}

#[test]
fn error_message_omits_reply_data() {
    let client = MockClient::from_reply(json!({"a": "(hunter2"}));
    for expression in [
        "abs(a)",
        "parse_json(a)",
        "add(a, a)",
        "regex_match(a, a)",
        "time_utc(a)",
        "to_boolean(a)",
    ] {
        let policy = build_call_policy(json!({"urlPath": "/api", "jmesPath": expression}));
        let message =
            expect_error(client.evaluate_rule(&policy, &build_create_request(build_pod())));
        assert!(message.contains(expression) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn reads_config_map_only_by_valid_name() {
    let policy = build_message_policy(
        json!([{"name": "map", "configMap": {"name": ANNOTATION}}]),
        "{{ map.data.shop }}",
    );
    assert_eq!(
        evaluate_rule(&policy, &build_annotated_request("allowed")),
        build_violation("ghcr.io/*")
    );
    assert_eq!(
        expect_error(evaluate_rule(&policy, &build_annotated_request("other"))),
        "context entry map: reading ConfigMap default/other: not found"
    );
    assert!(
        expect_error(evaluate_rule(&policy, &build_annotated_request("../secrets/a")))
            .contains("not a valid Kubernetes name")
    );
}

#[test]
fn error_names_only_the_entry_that_failed() {
    let context = json!([
        {"name": "inner", "apiCall": {"urlPath": "/api"}},
        {"name": "outer", "variable": {"jmesPath": "inner.items"}},
    ]);
    let policy = build_message_policy(context, "{{ outer }}");
    assert_eq!(
        expect_error(evaluate_rule(&policy, &build_create_request(build_pod()))),
        "context entry inner: /api on the API server: connection refused"
    );
}
