//! Compares the verdicts of `kubectl palisade eval` with those of the webhook.

use std::fs;

use palisade_tests::{
    Node, build_cluster_command,
    gate::{apply_and_wait_ready, build_cluster_policy, build_deny_rule},
    manifest::*,
};

use super::*;

#[test]
#[ignore = "needs a cluster"]
fn eval_matches_webhook_verdict_with_live_calls_and_mocks() {
    let service = start_service(CertificateAuthority::generate());
    let mut ns = Namespace::new("eval", Node::Host);
    let images = json!([{"key": "images", "value": "{{ images.containers.*.reference }}"}]);
    let scan = json!({"method": "POST", "data": images, "jmesPath": "items[0].status"});
    let call_fields = json!({
        "context": [{"name": "status", "apiCall": merge_json(service.build_api_call("/open/validateImages"), scan)}],
        "validate": {
            "message": "the scan has {{ status }}",
            "deny": {"conditions": [{"key": "{{ status }}", "operator": "NotEquals", "value": "passed"}]},
        },
    });
    let policy = build_cluster_policy(
        &ns,
        "scan",
        [merge_json(build_deny_rule(&ns, "scan", "Pod"), call_fields)],
    );
    apply_and_wait_ready(&mut ns, &policy);

    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let write_input = |name: &str, content: &Value| {
        fs::write(directory.path().join(name), content.to_string()).unwrap();
        format!("--{name}={}", directory.path().join(name).display())
    };
    // The plugin runs on the node, which has no DNS search domain that resolves `name.namespace`.
    let by_full_name =
        policy.to_string().replace(&service.host, &format!("{}.svc.cluster.local", service.host));
    let policy = write_input("policy", &serde_json::from_str(&by_full_name).unwrap());
    for (kind, image, status) in [
        ("Pod", DEBIAN, "passed"),
        ("Pod", "vulnerable", "failed"),
        ("Deployment", "vulnerable", "failed"),
    ] {
        let object = ns.build_workload(
            kind,
            "web",
            json!({"containers": [build_container(APP, image, &[])]}),
        );
        let object = merge_json(object, json!({"metadata": {"namespace": ns.name}}));
        let webhook = dry_run(&ns, &object).output();
        let denial = webhook.stderr.split_once("denied the request: ").map(|(_, denial)| denial);
        assert_eq!(denial.is_some(), status == "failed", "{webhook:?}");

        let call = json!({"url": "*/validateImages", "response": {"items": [{"status": status}]}});
        let mock = write_input("mock", &json!({"calls": [call]}));
        for flags in [None, Some(mock)] {
            let eval = build_cluster_command("exec", "")
                .arg(get_plugin_path())
                .arg("eval")
                .arg(&policy)
                .arg(write_input("resource", &object));
            let output = flags.into_iter().fold(eval, CommandBuilder::arg).output();
            assert_eq!(output.code, webhook.code, "{output:?}");
            assert!(
                output.stdout.contains(denial.unwrap_or_default()),
                "{output:?} and {denial:?}"
            );
        }
    }
}

fn get_plugin_path() -> String {
    build_cluster_command("exec", "printenv KUBECONFIG")
        .expect_success()
        .replace("/kubeconfig", "/plugins/kubectl-palisade")
}
