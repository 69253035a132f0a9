//! An invalid policy is rejected when it is applied.

use palisade_tests::{
    Node,
    gate::{build_cluster_policy, build_echo_rule},
    kubectl,
};

use super::*;

#[test]
#[ignore = "needs a cluster"]
fn invalid_policy_is_rejected_with_field_name() {
    let ns = Namespace::new("invalid", Node::Host);
    let build_rule_with_url =
        |url: &str| build_echo_rule(&ns, "r", json!({"service": {"url": url}}));
    let valid_rule = build_rule_with_url("https://service.shop/{{ request.name }}");
    let build_rule_with_message =
        |message: String| merge_json(valid_rule.clone(), json!({"validate": {"message": message}}));
    // With `--validate=false`, the API server prunes unknown fields unless the CRD preserves them.
    let apply =
        |policy: Value| kubectl("create --dry-run=server --validate=false -f -").input(policy);
    apply(build_cluster_policy(&ns, "good", [valid_rule.clone()])).expect_success();

    for (rule, expected) in [
        (build_rule_with_message("{{ request.[ }}".into()), "validate.message"),
        (build_rule_with_message("{{ frobnicate(request) }}".into()), "frobnicate"),
        (
            build_rule_with_message(format!("{}a{}", "{{ ".repeat(5000), " }}".repeat(5000))),
            "validate.message",
        ),
        (
            build_rule_with_message(format!(
                "{{{{ {}request{} }}}}",
                "(".repeat(50_000),
                ")".repeat(50_000)
            )),
            "validate.message",
        ),
        (merge_json(valid_rule.clone(), json!({"mutate": {"patchesJson6902": "[]"}})), "mutate"),
        (merge_json(valid_rule.clone(), json!({"validate": {"pattern": {"a": "b"}}})), "pattern"),
        (build_rule_with_url("https://{{ request.name }}.shop/"), "service.url"),
        (build_rule_with_url("https://scanner.palisade.test/"), "gate.allowedHosts"),
        (build_rule_with_url("http://192.0.2.1/"), "gate.allowedHosts"),
    ] {
        apply(build_cluster_policy(&ns, "bad", [rule])).expect_failure(expected);
    }
    let background = json!({"spec": {"background": true}});
    apply(merge_json(build_cluster_policy(&ns, "bad", [valid_rule]), background))
        .expect_failure("spec.background");
}
