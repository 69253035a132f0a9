//! Which objects a ClusterWatchRule selects, and the paths of their files.

use palisade_tests::{Namespace, Node, audit::*, get_condition, kubectl};
use serde_json::{Value, json};

use super::{
    apply_cluster_watch_rule, build_widget_crd, create_namespace_and_server, get_commit_summaries,
    kubectl_as, wait_until_synced,
};

/// Builds a selector for the namespaces that [`label_namespace`] has labelled with `value`.
fn build_selector(ns: &Namespace, value: &str) -> Value {
    json!({"matchLabels": {&ns.name: value}})
}

/// Labels `other`. The key is the name of `ns`, so no other test's rule selects the namespace.
fn label_namespace(ns: &Namespace, other: &Namespace, value: &str) {
    kubectl(&format!("label --overwrite namespace {} {}={value}", other.name, ns.name))
        .expect_success();
}

#[test]
#[ignore = "needs a cluster"]
fn cluster_rule_combines_scopes_and_selectors() {
    let (mut ns, server) = create_namespace_and_server("mixed");
    let [pci, blue] = ["pci", "blue"].map(|name| Namespace::new(name, Node::Host));
    label_namespace(&ns, &pci, "pci");
    label_namespace(&ns, &blue, "blue");
    server.configure(&ns, "repo", json!({}));
    let build_selected_item = |value, resources: &[&str]| json!({"scope": "Namespaced", "apiGroups": [""], "resources": resources, "namespaceSelector": build_selector(&ns, value)});
    let rules = json!([
        {"scope": "Cluster", "apiGroups": ["rbac.authorization.k8s.io"], "resources": ["clusterroles", "clusterrolebindings"], "operations": ["CREATE", "UPDATE", "DELETE"]},
        {"scope": "Namespaced", "apiGroups": ["apps"], "resources": ["deployments"]},
        build_selected_item("pci", &["secrets", "serviceaccounts"]),
        build_selected_item("blue", &["configmaps"]),
    ]);
    assert_eq!(apply_cluster_watch_rule(&mut ns, rules, "Ready")["status"]["resourceTypes"], 6);
    let admin = "rbac.authorization.k8s.io/v1/clusterroles/admin";
    server.wait_for_file(&format!("{admin}.yaml"));
    assert_eq!(get_commit_summaries(&server, admin)[0], "SNAPSHOT Palisade");

    let deployment = ns.build_idle_deployment("web");
    for namespace in [&ns, &blue, &pci] {
        namespace.apply(&deployment);
        namespace.kubectl("create secret generic password").expect_success();
        namespace.kubectl("create configmap settings").expect_success();
    }
    for namespace in [&ns, &blue, &pci] {
        server.wait_for_commit(&format!(
            "[CREATE] apps/v1/deployments/{}/web by admin",
            namespace.name
        ));
    }
    server.wait_for_commit(&format!("[CREATE] v1/secrets/{}/password by admin", pci.name));
    wait_until_synced(&blue, &server);
    let mut selected = server.list_files();
    selected.retain(|path| path.ends_with("/password.yaml") || path.ends_with("/settings.yaml"));
    let expected = [
        format!("v1/configmaps/{}/settings.yaml", blue.name),
        format!("v1/secrets/{}/password.yaml", pci.name),
    ];
    assert_eq!(selected, expected);

    let table = kubectl("get clusterwatchrule").arg(&ns.name).expect_success();
    let cells: Vec<_> = table.split_whitespace().take(9).collect();
    let header = ["NAME", "GITREPOCONFIG", "NAMESPACE", "READY", "AGE"];
    assert_eq!(cells, [&header[..], &[&ns.name, "repo", &ns.name, "True"]].concat());
}

#[test]
#[ignore = "needs a cluster"]
fn records_nodes_storage_classes_and_crds() {
    let (mut ns, server) = create_namespace_and_server("infrastructure");
    server.configure(&ns, "repo", json!({}));
    let rules = json!([
        {"scope": "Cluster", "apiGroups": [""], "resources": ["nodes", "persistentvolumes"]},
        {"scope": "Cluster", "apiGroups": ["storage.k8s.io"], "resources": ["storageclasses", "volumeattachments"]},
        {"scope": "Cluster", "apiGroups": ["apiextensions.k8s.io"], "apiVersions": ["v1"], "resources": ["customresourcedefinitions"]},
    ]);
    apply_cluster_watch_rule(&mut ns, rules, "Ready");

    kubectl_as(&ns, "alice", &format!("label node host {}=yes", ns.name)).expect_success();
    kubectl_as(&ns, "bob", &format!("label node host {}-", ns.name)).expect_success();
    let commit = server.wait_for_commit("[UPDATE] v1/nodes/host by alice");
    let node = server.read_object_at(&commit.id, "v1/nodes/host.yaml").unwrap();
    assert_eq!(node["metadata"]["labels"][&ns.name], "yes");
    server.wait_for_commit("[UPDATE] v1/nodes/host by bob");

    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": ns.name}, "provisioner": "a.test/disk"});
    ns.apply_cluster_wide(&class);
    let class = server.wait_for_file(&format!("storage.k8s.io/v1/storageclasses/{}.yaml", ns.name));
    assert_eq!(class["provisioner"], "a.test/disk");

    kubectl_as(&ns, "alice", "apply -f -").input(build_widget_crd(&ns, &["v1"])).expect_success();
    kubectl_as(&ns, "bob", "apply -f -")
        .input(build_widget_crd(&ns, &["v1", "v2"]))
        .expect_success();
    kubectl_as(&ns, "carol", "delete -f -").input(build_widget_crd(&ns, &["v1"])).expect_success();
    let path =
        format!("apiextensions.k8s.io/v1/customresourcedefinitions/widgets.{}.test", ns.name);
    server.wait_for_commit(&format!("[DELETE] {path}"));
    assert_eq!(
        get_commit_summaries(&server, &path),
        ["CREATE alice", "UPDATE bob", "DELETE carol"]
    );
}

#[test]
#[ignore = "needs a cluster"]
fn cluster_rule_records_only_while_access_policy_allows() {
    let (mut ns, server) = create_namespace_and_server("allowed");
    let rules = json!([{"scope": "Namespaced", "resources": ["configmaps"], "namespaceSelector": build_selector(&ns, "own")}]);
    let rule = &format!("clusterwatchrule/{}", ns.name);
    label_namespace(&ns, &ns, "own");
    apply_cluster_watch_rule(&mut ns, rules, "GitRepoConfigNotFound");
    server.configure(&ns, "repo", json!({"accessPolicy": null}));
    let denied = wait_for_reason(&ns, rule, "AccessDenied");
    assert!(get_condition(&denied, "Ready")["message"].to_string().contains("allowClusterRules"));

    let set_cluster_rules_allowed = |is_allowed: bool, reason| {
        ns.patch(
            "gitrepoconfig/repo",
            json!({"spec": {"accessPolicy": {"allowClusterRules": is_allowed}}}),
        );
        wait_for_reason(&ns, rule, reason);
    };
    set_cluster_rules_allowed(true, "Ready");
    ns.kubectl("create configmap seen").expect_success();
    wait_until_synced(&ns, &server);

    set_cluster_rules_allowed(false, "AccessDenied");
    for change in ["create configmap unseen", "delete configmap unseen", "label configmap seen a=b"]
    {
        ns.kubectl(change).expect_success();
    }
    set_cluster_rules_allowed(true, "Ready");
    wait_until_synced(&ns, &server);
    let get_summaries =
        |name| get_commit_summaries(&server, &format!("v1/configmaps/{}/{name}", ns.name));
    assert_eq!(get_summaries("seen"), ["CREATE admin", "SNAPSHOT Palisade"]);
    assert_eq!(get_summaries("unseen"), [""; 0]);
}

#[test]
#[ignore = "needs a cluster"]
fn rule_filters_by_operation_and_tracks_namespace_labels() {
    let (mut ns, server) = create_namespace_and_server("labels");
    let other = Namespace::new("relabelled", Node::Host);
    server.configure(&ns, "repo", json!({}));
    label_namespace(&ns, &ns, "creations");
    let build_item = |value, operations: &[&str]| json!({"scope": "Namespaced", "resources": ["configmaps"], "operations": operations, "namespaceSelector": build_selector(&ns, value)});
    let rules = json!([build_item("creations", &["CREATE"]), build_item("all", &["*"])]);
    apply_cluster_watch_rule(&mut ns, rules, "Ready");
    let build_path = |ns: &Namespace| format!("v1/configmaps/{}/web", ns.name);

    other.kubectl("create configmap web").expect_success();
    for change in ["create configmap web", "label configmap web a=b", "delete configmap web"] {
        ns.kubectl(change).expect_success();
    }
    wait_until_synced(&ns, &server);
    assert_eq!(get_commit_summaries(&server, &build_path(&ns)), ["CREATE admin"]);
    assert_eq!(get_commit_summaries(&server, &build_path(&other)), [""; 0]);

    label_namespace(&ns, &other, "all");
    server.wait_for_file(&format!("{}.yaml", build_path(&other)));
    other.kubectl("label configmap web a=b").expect_success();
    wait_until_synced(&other, &server);
    label_namespace(&ns, &other, "none");
    // Label changes arrive in order on the namespace watch, so once this one has taken effect, so
    // has the previous one.
    label_namespace(&ns, &ns, "all");
    server.wait_until_file_removed(&format!("{}.yaml", build_path(&ns)));
    other.kubectl("delete configmap web").expect_success();
    wait_until_synced(&ns, &server);
    assert_eq!(
        get_commit_summaries(&server, &build_path(&other)),
        ["SNAPSHOT Palisade", "UPDATE admin"]
    );
}

#[test]
#[ignore = "needs a cluster"]
fn invalid_rule_or_repository_config_reports_cause() {
    let (mut ns, server) = create_namespace_and_server("invalid");
    for (changes, expected) in [
        (json!({"repoUrl": "file:///etc"}), "spec.repoUrl"),
        (json!({"repoUrl": "http://git.test/a"}), "audit.extraSchemes"),
        (json!({"branch": "a..b"}), "spec.branch"),
        (json!({"path": "../up"}), "spec.path"),
        (json!({"push": {"interval": "5"}}), "spec.push.interval"),
        (json!({"encryption": {"age": {"recipients": ["age1"]}}}), "spec.encryption.age"),
        (json!({"accessPolicy": {"allowClusterRule": true}}), "unknown field `allowClusterRule`"),
    ] {
        ns.kubectl("create -f -")
            .input(server.build_config("repo", changes))
            .expect_failure(expected);
    }
    server.configure(&ns, "repo", json!({}));
    let build_items = |selector| json!([{"scope": "Namespaced", "resources": ["configmap"], "namespaceSelector": selector}]);
    let misspelt = build_cluster_watch_rule(
        "misspelt",
        &ns,
        "repo",
        build_items(json!({"matchLabel": {"a": "b"}})),
    );
    kubectl("create -f -").input(misspelt).expect_failure("unknown field `matchLabel`");

    let unknown = json!({"matchExpressions": [{"key": "a", "operator": "Near"}]});
    apply_cluster_watch_rule(&mut ns, build_items(unknown), "InvalidSelector");
    let singular = apply_cluster_watch_rule(&mut ns, build_items(Value::Null), "Ready");
    let message = get_condition(&singular, "Ready")["message"].as_str().unwrap();
    assert!(message.starts_with("\"configmap\" matches nothing"), "{message}");
}
