//! The requests that the gate sends to a service, and the responses that a policy receives.

use palisade_tests::{
    Node, Subject,
    audit::build_secret,
    gate::{apply_and_wait_ready, build_cluster_policy, build_deny_rule, build_echo_rule},
    installation::system_kubectl,
    kubectl,
    manifest::*,
    tls::load_cluster_ca,
};

use super::*;

fn load_sample(name: &str, service: &Service) -> Value {
    let samples = include_str!("samples.yaml").replace("service.namespace", &service.host);
    serde_saphyr::from_str::<Value>(&samples).unwrap()[name].take()
}

fn build_deny_unless(key: &str, value: Value) -> Value {
    json!({"deny": {"conditions": [{"key": key, "operator": "NotEquals", "value": value}]}})
}

#[test]
#[ignore = "needs a cluster"]
fn sample_calls_succeed_and_kubectl_explains_their_fields() {
    let explained = kubectl("explain cpol.spec.rules.context.apiCall.service").expect_success();
    for text in ["caBundle", "data", "method", "urlPath", "auth", "PEM certificates"] {
        assert!(explained.contains(text), "{explained}");
    }

    // The first sample has no caBundle, so its service needs a certificate from the cluster's CA.
    let (checker, scanner) = std::thread::scope(|scope| {
        let checker = scope.spawn(|| start_service(load_cluster_ca()));
        let scanner = start_service(CertificateAuthority::generate());
        (checker.join().unwrap(), scanner)
    });
    let mut ns = Namespace::new("samples", Node::Host);
    let get = json!({"context": load_sample("get", &checker), "validate": build_deny_unless("{{ allowed }}", true.into())});
    let cert = json!({"name": "cert", "variable": {"value": scanner.ca.pem}});
    let post = json!({
        "context": [cert, load_sample("post", &scanner)[0]],
        "validate": merge_json(build_deny_unless("{{ failedCount }}", 0.into()), json!({"message": "{{ failedCount }} failed"})),
    });
    let rules = [
        merge_json(build_deny_rule(&ns, "get", "Secret"), get),
        merge_json(build_deny_rule(&ns, "post", "Pod"), post),
    ];
    let policy = build_cluster_policy(&ns, "samples", rules);
    apply_and_wait_ready(&mut ns, &policy);

    let create_as = |account| {
        let create =
            ns.kubectl("create secret generic s --dry-run=server --as-group=system:masters");
        create.arg(format!("--as=system:serviceaccount:{}:{account}", ns.name))
    };
    create_as("deployer").expect_success();
    create_as("stranger").expect_failure("rule get: no");
    assert!(checker.read_log().contains("/check?sa=stranger"));

    let mut pod = ns.build_workload("Pod", "web", build_sleep_pod_spec());
    dry_run(&ns, &pod).expect_success();
    pod["spec"]["initContainers"] = json!([
        build_container("a", "vulnerable:1", &[]),
        build_container("b", "ghcr.io/a/vulnerable", &[])
    ]);
    dry_run(&ns, &pod).expect_failure("rule post: 2 failed");
}

#[test]
#[ignore = "needs a cluster"]
fn request_data_is_escaped_in_calls_and_never_evaluated() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = Namespace::new("shapes", Node::Host);
    let text = "{{ request.object.data.text }}";
    let post = json!({"method": "POST", "jmesPath": "[method, headers.\"content-type\", body]", "data": [
        {"key": "text", "value": text},
        {"key": "literal", "value": "{{ {kind: request.kind.kind, inner: {one: `1`}} }}"},
    ]});
    let url =
        json!({"jmesPath": "[path, query]", "service": {"query": [{"key": "b", "value": text}]}});
    let header = json!({"jmesPath": "headers.\"x-text\"", "service": {"headers": [{"key": "X-Text", "value": text}]}});
    let mut listed = build_deny_rule(&ns, "listed", "ConfigMap");
    listed["match"]["resources"]["names"] = json!(["listed"]);
    listed["validate"]["deny"] =
        json!({"conditions": [{"key": [text], "operator": "AnyNotIn", "value": ["a", "b"]}]});
    let rules = [
        build_echo_rule(&ns, "post", merge_json(service.build_api_call("/echo"), post)),
        build_echo_rule(
            &ns,
            "url",
            merge_json(service.build_api_call(&format!("/echo/{text}/end?a={text}")), url),
        ),
        build_echo_rule(&ns, "header", merge_json(service.build_api_call("/echo/header"), header)),
        build_echo_rule(
            &ns,
            "chunked",
            service.build_api_call(&format!(":{}/chunked", Service::HTTP1_PORT)),
        ),
        listed,
    ];
    let policy = build_cluster_policy(&ns, "shapes", rules);
    apply_and_wait_ready(&mut ns, &policy);
    let send = |rule, text: &str| dry_run(&ns, &build_config_map(rule, json!({"text": text})));

    let braces = "{{ request.userInfo.username }} }} {{";
    let body = json!({"text": braces, "literal": {"kind": "ConfigMap", "inner": {"one": 1}}});
    assert_eq!(get_echoed_reply(send("post", braces)), json!(["POST", "application/json", body]));
    assert_eq!(get_echoed_reply(send("chunked", "")), json!({"said": "hello"}));

    let encoded = "..%2Fx%20y%26z%3D1%3F%23";
    let expected = json!([format!("/echo/{encoded}/end"), format!("a={encoded}&b={encoded}")]);
    assert_eq!(get_echoed_reply(send("url", "../x y&z=1?#")), expected);
    let sent = service.read_log();
    send("url", "..").expect_failure("entry reply");
    send("header", "a\r\nX-Other: b").expect_failure("entry reply");
    assert_eq!(service.read_log(), sent);
    assert_eq!(get_echoed_reply(send("header", "a b")), "a b");

    send("listed", "a").expect_success();
    for wildcard in ["*", "?"] {
        send("listed", wildcard).expect_failure("rule listed: no");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn service_token_passes_token_review_and_is_rejected_by_api_server() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = Namespace::new("token", Node::Host);
    let header = json!({"jmesPath": "headers.authorization || 'none'"});
    let unverified = json!({"service": {"caBundle": null, "insecureSkipVerify": true}});
    let rules = [
        build_echo_rule(&ns, "token", merge_json(service.build_api_call("/echo"), header.clone())),
        build_echo_rule(
            &ns,
            "none",
            merge_json(
                service.build_api_call("/echo"),
                json!({"service": {"auth": {"type": "none"}}}),
            ),
        ),
        build_echo_rule(
            &ns,
            "unverified",
            merge_json(merge_json(service.build_api_call("/open/echo"), header), unverified),
        ),
    ];
    let policy = build_cluster_policy(&ns, "token", rules);
    apply_and_wait_ready(&mut ns, &policy);

    trigger_rule(&ns, "none").expect_failure("status 401");
    assert_eq!(get_echoed_reply(trigger_rule(&ns, "unverified")), "none");
    let header = get_echoed_reply(trigger_rule(&ns, "token"));
    let server = kubectl("config view -o jsonpath={.clusters[0].cluster.server}").expect_success();
    let empty_kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let whoami = |token: &str| {
        let whoami = kubectl("auth whoami --insecure-skip-tls-verify --kubeconfig")
            .arg(empty_kubeconfig.path().display());
        whoami.arg(format!("--server={server}")).arg(format!("--token={token}"))
    };
    whoami(header.as_str().unwrap().strip_prefix("Bearer ").unwrap())
        .expect_failure("Unauthorized");
    whoami(&ns.kubectl("create token default").expect_success()).expect_success();
}

/// Kubelet may take over a minute to mount the Secret.
#[test]
#[ignore = "needs a cluster"]
fn long_basic_auth_and_mutual_tls_use_listed_secret() {
    let service = start_service(CertificateAuthority::generate());
    let (certificate, key) = service.ca.issue(Subject::user("gate"));
    let data = json!({"username": "Aladdin", "password": "open sesame", "tls.crt": certificate, "tls.key": key});
    system_kubectl("apply -f -").input(build_secret("lab-credentials", &data)).expect_success();
    // Updating a pod makes kubelet resync its volumes immediately.
    system_kubectl("annotate --overwrite pods -l app.kubernetes.io/component=gate")
        .arg(format!("test={}", service.host))
        .expect_success();

    let mut ns = Namespace::new("credentials", Node::Host);
    let build_auth_rule = |name, kind, secret| {
        let auth = json!({"auth": {"type": kind, "secretName": secret}});
        let changes =
            json!({"service": auth, "jmesPath": "[headers.authorization, hasCertificate]"});
        build_echo_rule(&ns, name, merge_json(service.build_api_call("/open/echo"), changes))
    };
    let rules = [
        build_auth_rule("basic", "basic", "lab-credentials"),
        build_auth_rule("mutual", "mTLS", "lab-credentials"),
        build_auth_rule("own", "basic", "palisade-gate"),
    ];
    let policy = build_cluster_policy(&ns, "credentials", rules);
    apply_and_wait_ready(&mut ns, &policy);
    for (rule, expected) in
        [("basic", r#"["Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==",false]"#), ("mutual", "[null,true]")]
    {
        wait_for_denial(|| trigger_rule(&ns, rule), expected);
    }
    trigger_rule(&ns, "own").expect_failure("gate.credentialSecrets");
}
