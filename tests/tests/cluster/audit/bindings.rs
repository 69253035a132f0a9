//! The Event, and the commit under the example audit rule, that each way of unbinding leaves.

use anyhow::ensure;
use palisade_api::names::POLICY_LABEL;
use palisade_tests::{Namespace, audit::*, kubectl, manifest::*, wait_until};
use serde_json::{Value, json};

use super::{create_namespace_and_server, get_commit_summaries, kubectl_as, plugin};

/// Builds a workload whose pods are never scheduled.
fn build_pending_workload(ns: &Namespace, kind: &str, name: &str) -> Value {
    let mut pod = build_sleep_pod_spec();
    pod["schedulerName"] = "none".into();
    ns.build_workload(kind, name, pod)
}

/// Returns `KIND/NAME: MESSAGE` for each `PolicyUnbound` Event that the user `viewer` finds, sorted.
fn list_unbound_events(ns: &Namespace) -> Vec<String> {
    let list = ns.kubectl("get events --as=viewer --field-selector=reason=PolicyUnbound");
    let list = list.json().unwrap();
    let format_event = |event: &Value| {
        let get_text = |pointer| event.pointer(pointer).unwrap().as_str().unwrap();
        let [kind, name] = ["/involvedObject/kind", "/involvedObject/name"].map(get_text);
        format!("{kind}/{name}: {}", get_text("/message"))
    };
    let mut events: Vec<_> = list["items"].as_array().unwrap().iter().map(format_event).collect();
    events.sort();
    events
}

#[test]
#[ignore = "needs a cluster"]
fn each_unbinding_leaves_one_event_and_one_attributed_commit() {
    let (mut ns, server) = create_namespace_and_server("unbinding");
    ns.kubectl("create rolebinding view --clusterrole=view --user=viewer").expect_success();
    let build = |kind, name| build_pending_workload(&ns, kind, name);
    let mut large = with_policy_label(build("Deployment", "large"), "old");
    large["spec"]["replicas"] = 12.into();
    let mut cron = build("CronJob", "cron");
    cron["spec"]["jobTemplate"] =
        with_template_policy_label(cron["spec"]["jobTemplate"].take(), "old");
    let policies = ["old", "new", "relearned"].map(|name| build_policy(name, "monitor", &[SLEEP]));
    ns.apply(&build_list(policies.into_iter().chain([
        large,
        cron,
        with_policy_label(build("Pod", "bare"), "old"),
        with_policy_label(ns.build_idle_deployment("idle"), "relearned"),
        with_template_policy_label(build("Deployment", "inner"), "old"),
        with_template_policy_label(build("ReplicaSet", "set"), "old"),
        with_template_policy_label(build("StatefulSet", "db"), "old"),
        build("Deployment", "unbound"),
    ])));
    ns.wait_for_object("deployment/large", |deployment| deployment["status"]["replicas"] == 12);
    ns.wait_for_object("pod/db-0", |_| true);
    server.configure(&ns, "audit", json!({}));
    plugin::apply_example_rule(&mut ns);
    wait_for_reason(&ns, &format!("clusterwatchrule/{}", ns.name), "Ready");

    // None of these changes a binding.
    ns.kubectl("annotate --all deployments,pods team=shop").expect_success();
    ns.kubectl("scale deployment/large deployment/inner --replicas=11").expect_success();
    ns.kubectl("delete pods --selector=app=set").expect_success();

    let build_template_patch = |label: Value| json!({"spec": {"template": {"metadata": {"labels": {POLICY_LABEL: label}}}}});
    let patch_as_alice = |object: &str, patch: Value| {
        kubectl_as(&ns, "alice", "patch --type=merge")
            .args(object)
            .arg("-p")
            .arg(patch)
            .expect_success();
    };
    patch_as_alice("deployment/inner", build_template_patch("new".into()));
    patch_as_alice("replicaset/set", build_template_patch(Value::Null));
    patch_as_alice(
        "cronjob/cron",
        json!({"spec": {"jobTemplate": build_template_patch(Value::Null)}}),
    );
    kubectl_as(&ns, "alice", &format!("label --overwrite pod/bare {POLICY_LABEL}=new"))
        .expect_success();
    kubectl_as(&ns, "alice", &format!("label deployment/large pod/db-0 {POLICY_LABEL}-"))
        .expect_success();
    ns.kubectl("create rolebinding alice --clusterrole=cluster-admin --user=alice")
        .expect_success();
    kubectl("palisade relearn deployment/idle --yes --timeout=2m --as=alice --namespace")
        .arg(&ns.name)
        .expect_success();

    let (message, in_template) = ("No longer bound to WorkloadPolicy", "(in the pod template)");
    let expected_events = [
        format!("CronJob/cron: {message} old {in_template}"),
        format!("Deployment/idle: {message} relearned"),
        format!("Deployment/inner: {message} old {in_template}"),
        format!("Deployment/large: {message} old"),
        format!("Pod/bare: {message} old"),
        format!("Pod/db-0: {message} old"),
        format!("ReplicaSet/set: {message} old {in_template}"),
    ];
    wait_until("one Event for each unbinding", || {
        let events = list_unbound_events(&ns);
        ensure!(events == expected_events, "the Events are {events:#?}");
        Ok(())
    });

    let unbound_paths = [
        ("apps/v1/deployments", "idle"),
        ("apps/v1/deployments", "inner"),
        ("apps/v1/deployments", "large"),
        ("apps/v1/replicasets", "set"),
        ("batch/v1/cronjobs", "cron"),
        ("v1/pods", "bare"),
        ("v1/pods", "db-0"),
    ]
    .map(|(resource, name)| format!("{resource}/{}/{name}", ns.name));
    for path in &unbound_paths {
        server.wait_for_commit(&format!("[UPDATE] {path}"));
        let mut commits = get_commit_summaries(&server, path);
        commits.retain(|summary| !summary.starts_with("SNAPSHOT"));
        assert_eq!(commits, ["UPDATE alice"], "{path}");
    }
    let mut other_files = server.list_files();
    other_files.retain(|file| {
        file.contains(&format!("/{}/", ns.name))
            && ["apps/", "batch/", "v1/"].iter().any(|prefix| file.starts_with(prefix))
            && !unbound_paths.iter().any(|path| *file == format!("{path}.yaml"))
    });
    assert_eq!(other_files, [format!("apps/v1/statefulsets/{}/db.yaml", ns.name)]);
}
