//! Handing a promoted policy over to a file in Git.

use palisade_api::names::{PROMOTE_LABEL, PROMOTED_FROM_ANNOTATION, condition::COMPLETE};
use palisade_tests::{CommandBuilder, Namespace, Node, Verdict, manifest::*};
use serde_json::{Value, json};

use crate::plugin::kubectl_palisade;

const SERVER_SIDE: &str = "apply --server-side --force-conflicts --field-manager=gitops -f -";
const CLIENT_SIDE: &str = "apply -f -";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[test]
#[ignore = "needs a cluster"]
fn list_removed_from_exported_policy_is_no_longer_allowed() {
    let ns = Namespace::new("gitops-export", Node::Host);
    let script = format!("cp {DATE} /tmp/date; /tmp/date; exec {SLEEP} infinity");
    ns.apply(&ns.build_workload("Deployment", "web", build_pod_spec(&["bash", "-c", &script])));
    let pod = ns.wait_for_pod("web");
    ns.wait_until_learned("deployments-web", APP, &[SLEEP]);
    ns.wait_for_condition("wpp/deployments-web", COMPLETE, "True");
    kubectl_palisade(&ns, "promote deployment/web --bind --timeout=2m").expect_success();
    let mut file = kubectl_palisade(&ns, "export policy deployment/web").json().unwrap();
    kubectl_palisade(&ns, "allow deployment/web --timeout=2m").arg(ID).expect_success();
    kubectl_palisade(&ns, "protect deployment/web --yes --timeout=2m").expect_success();
    assert_eq!([ID, "/tmp/date"].map(|program| ns.exec(&pod, program)), [Verdict::Ran; 2]);

    wait_until_recorded(&ns, &["deployments-web".to_owned()]);
    let managers = ns
        .kubectl("get wp,wpt --show-managed-fields -o jsonpath={..managedFields[*].manager}")
        .expect_success();
    let mut managers: Vec<_> = managers.split(' ').collect();
    managers.sort_unstable();
    managers.dedup();
    assert_eq!(managers, ["kubectl-palisade", "palisade-last-applied", "palisade-runtime"]);

    file["spec"]["mode"] = "protect".into();
    let lists = &mut file["spec"]["rulesByContainer"][APP]["rules"]["executables"];
    assert_eq!(lists.as_object_mut().unwrap().remove("mutable"), Some(json!(["/tmp/date"])));
    let unforced = SERVER_SIDE.replace(" --force-conflicts", "");
    ns.kubectl(&unforced).input(&file).expect_failure(r#"conflict with "kubectl-palisade""#);
    ns.kubectl(SERVER_SIDE).input(&file).expect_success();
    assert_eq!(ns.wait_until_enforced("deployments-web", 1)["spec"], file["spec"]);
    assert_eq!([ID, "/tmp/date"].map(|program| ns.exec(&pod, program)), [Verdict::Blocked; 2]);
}

/// Waits until the last-applied annotation of every policy in `names` has the policy's spec.
fn wait_until_recorded(ns: &Namespace, names: &[String]) {
    for name in names {
        ns.wait_for_object(&format!("wp/{name}"), |policy| {
            let text = policy["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or("{}");
            serde_json::from_str::<Value>(text).unwrap()["spec"] == policy["spec"]
        });
    }
}

/// Creates the policies `names` as 0.1.0 stored them: with no last-applied annotation, and with
/// each field owned separately by the manager `unknown`.
fn create_released_policies(ns: &Namespace, names: &[String], spec: &Value) {
    fn build_field_set(value: &Value) -> Value {
        let Some(fields) = value.as_object() else { return json!({}) };
        let fields = fields.iter().map(|(key, value)| (format!("f:{key}"), build_field_set(value)));
        fields.chain([(".".to_owned(), json!({}))]).collect()
    }
    let policies = names.iter().map(|name| build_resource("WorkloadPolicy", name, spec.clone()));
    ns.kubectl("create -f -").input(build_list(policies)).expect_success();
    let manager = json!({
        "manager": "unknown",
        "operation": "Update",
        "apiVersion": "security.rancher.io/v1alpha1",
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:spec": build_field_set(spec)},
    });
    let metadata =
        json!({"annotations": {PROMOTED_FROM_ANNOTATION: "1"}, "managedFields": [manager]});
    patch_policies(ns, names, &json!({"metadata": metadata})).expect_success();
}

fn patch_policies(ns: &Namespace, names: &[String], patch: &Value) -> CommandBuilder {
    let policies = names.iter().map(|name| build_resource("WorkloadPolicy", name, json!({})));
    ns.kubectl("patch --type=merge -f - --patch").arg(patch).input(build_list(policies))
}

#[test]
#[ignore = "needs a cluster"]
fn first_apply_replaces_whole_spec_for_each_origin_form_and_apply_mode() {
    let ns = Namespace::new("gitops-apply", Node::Host);
    let (short_form, long_form) = (build_rules(&[SLEEP]), json!({"rules": build_rules(&[SLEEP])}));
    let variants = [
        ("server-short", SERVER_SIDE, &short_form),
        ("server-long", SERVER_SIDE, &long_form),
        ("client-short", CLIENT_SIDE, &short_form),
        ("client-long", CLIENT_SIDE, &long_form),
    ];
    let origins = ["promoted", "edited", "released"];
    let names = origins.map(|origin| variants.map(|(variant, ..)| format!("{origin}-{variant}")));
    let [promoted, edited, released] = &names;

    let learned = json!({"executables": {"allowed": [SLEEP, ID], "mutable": ["/tmp/tool"]}});
    let proposals = promoted.iter().chain(edited).map(|name| {
        let spec = json!({"rulesByContainer": {APP: learned, "proxy": learned}});
        let mut proposal = build_resource("WorkloadPolicyProposal", name, spec);
        proposal["metadata"]["labels"][PROMOTE_LABEL] = "monitor".into();
        proposal
    });
    ns.apply(&build_list(proposals));
    let containers = json!({APP: {"rules": learned}, "proxy": {"rules": learned}});
    let spec =
        json!({"mode": "monitor", "unlistedContainers": "allow", "rulesByContainer": containers});
    create_released_policies(&ns, released, &spec);
    wait_until_recorded(&ns, edited);

    // A merge patch still changes only the fields that it names.
    let edit =
        json!({"spec": {"unlistedContainers": "allow", "rulesByContainer": {"debug": learned}}});
    patch_policies(&ns, edited, &edit).expect_success();
    let stored = ns.get(&format!("wp/{}", edited[0])).unwrap();
    assert_eq!(stored["spec"]["rulesByContainer"].as_object().unwrap().len(), 3);

    let assert_apply_replaces_specs = |origins: &[&str]| {
        for (variant, apply, rules) in variants {
            let spec = json!({"mode": "protect", "rulesByContainer": {APP: rules}});
            let files = origins.iter().map(|origin| {
                build_resource("WorkloadPolicy", &format!("{origin}-{variant}"), spec.clone())
            });
            let applied = ns.kubectl(apply).input(build_list(files)).json().unwrap();
            let applied = applied["items"].as_array().unwrap();
            assert_eq!(applied.len(), origins.len());
            for policy in applied {
                assert_eq!(policy["spec"], spec, "{}", policy["metadata"]["name"]);
                let annotations = &policy["metadata"]["annotations"];
                assert!(annotations[PROMOTED_FROM_ANNOTATION].is_string(), "{annotations}");
            }
        }
    };
    wait_until_recorded(&ns, names.as_flattened());
    assert_apply_replaces_specs(&origins);

    // The unchanged file also reverts a later edit.
    patch_policies(&ns, names.as_flattened(), &edit).expect_success();
    let client_side = names.as_flattened().iter().filter(|name| name.contains("client"));
    wait_until_recorded(&ns, &client_side.cloned().collect::<Vec<_>>());
    assert_apply_replaces_specs(&origins);
}

#[test]
#[ignore = "needs a cluster"]
fn controller_can_change_only_one_annotation_of_policy() {
    let ns = Namespace::new("gitops-guard", Node::Host);
    ns.apply(&build_policy("web", "protect", &[SLEEP]));
    let patch_as_controller = |patch: Value| {
        patch_policies(&ns, &["web".to_owned()], &patch)
            .args("--dry-run=server --as=system:serviceaccount:palisade-system:palisade-runtime")
    };
    patch_as_controller(json!({"metadata": {"annotations": {LAST_APPLIED: "{}"}}}))
        .expect_success();
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": "1"});
    for patch in [
        json!({"spec": {"mode": "monitor"}}),
        json!({"metadata": {"annotations": {"team": "shop"}}}),
        json!({"metadata": {"labels": {"team": "shop"}}}),
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
        json!({"metadata": {"ownerReferences": [owner]}}),
    ] {
        patch_as_controller(patch).expect_failure("the controller may change only the annotation");
    }
}
