//! Applying a file from the audit repository restores its object.

use std::collections::BTreeSet;

use palisade_tests::{Namespace, installation::Cleanup, kubectl, wait_until};
use serde_json::{Value, json};

use super::{apply_cluster_watch_rule, build_widget_crd, create_namespace_and_server};

/// Returns the resource, API version and kind of each built-in type that supports create and watch.
fn list_built_in_types() -> Vec<[String; 3]> {
    let table = kubectl("api-resources --no-headers --verbs=create,list,watch").expect_success();
    let types = table.lines().map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [resource, .., version, _, kind] => [resource, version, kind].map(str::to_owned),
        _ => panic!("{line}"),
    });
    let is_built_in = |version: &str| {
        version
            .split_once('/')
            .is_none_or(|(group, _)| !group.contains('.') || group.ends_with(".k8s.io"))
    };
    // Restoring a Secret is tested in `secrets.rs`.
    types.filter(|[_, version, kind]| is_built_in(version) && kind != "Secret").collect()
}

/// Runs `kubectl VERB` on `objects`, and returns the objects in the API server's responses.
fn run_kubectl(ns: &Namespace, verb: &str, objects: &str) -> Vec<Value> {
    let responses = ns.kubectl(verb).args("-o json -f -").input(objects).expect_success();
    let responses = serde_json::Deserializer::from_str(&responses).into_iter::<Value>();
    let flatten_list =
        |response: Value| response["items"].as_array().cloned().unwrap_or(vec![response]);
    responses.flat_map(|response| flatten_list(response.unwrap())).collect()
}

/// Formats `object` without the fields that the API server assigns on creation.
fn normalize_object(mut object: Value) -> String {
    let assigned = [&object["metadata"]["uid"], &object["spec"]["clusterIP"]];
    let assigned =
        assigned.map(|value| value.as_str().filter(|value| *value != "None").map(str::to_owned));
    object["status"].take();
    let metadata = &mut object["metadata"];
    for field in ["creationTimestamp", "resourceVersion"] {
        metadata[field].take();
    }
    metadata["annotations"]["kubectl.kubernetes.io/last-applied-configuration"].take();
    assigned
        .iter()
        .flatten()
        .fold(format!("{object:#}"), |text, value| text.replace(value, "chosen"))
}

#[test]
#[ignore = "needs a cluster"]
fn serial_every_built_in_kind_and_custom_resource_is_restored_unchanged() {
    let (mut ns, server) = create_namespace_and_server("kinds");
    ns.apply_cluster_wide(&build_widget_crd(&ns, &["v1"]));
    let types = list_built_in_types();
    let resources: Vec<_> =
        types.iter().map(|[resource, ..]| &**resource).chain(["widgets"]).collect();
    server.configure(&ns, "repo", json!({}));
    let selector = ns.build_name_selector();
    let rules = json!([
        {"scope": "Cluster", "resources": resources},
        {"scope": "Namespaced", "resources": resources, "namespaceSelector": selector},
        {"scope": "Namespaced", "apiGroups": ["events.k8s.io"], "resources": ["events"], "namespaceSelector": selector},
    ]);
    apply_cluster_watch_rule(&mut ns, rules, "Ready");

    let manifests = include_str!("kinds.yaml").replace("UNIQUE", &ns.name);
    let delete = || ns.kubectl("delete --ignore-not-found -f -").input(&manifests);
    let mut last_deletion = delete();
    let _objects = Cleanup::on_drop(move || drop(last_deletion.output()));
    let originals = run_kubectl(&ns, "create", &manifests);
    let created_types: BTreeSet<_> = originals
        .iter()
        .map(|object| format!("{} {}", object["apiVersion"], object["kind"]))
        .collect();
    for [_, version, kind] in &types {
        assert!(
            created_types.contains(&format!("{version:?} {kind:?}")),
            "kinds.yaml has no {kind}"
        );
    }

    let files = wait_until("a commit for each object", || {
        let commits = server.list_commits();
        let read_first_file = |object: &Value| {
            // An Event is served by two groups, and so has two files.
            let directory = format!("{}/", object["apiVersion"].as_str().unwrap());
            let commit = commits.iter().find(|commit| {
                commit.get_trailer("UID") == object["metadata"]["uid"].as_str()
                    && commit.paths[0].starts_with(&directory)
            });
            let file = commit.and_then(|commit| server.read_file_at(&commit.id, &commit.paths[0]));
            file.ok_or_else(|| anyhow::anyhow!("no commit has the object {object}"))
        };
        originals.iter().map(read_first_file).collect::<Result<Vec<_>, _>>()
    });
    delete().expect_success();
    let restored = run_kubectl(&ns, "apply", &files.join("---\n"));
    assert_eq!(restored.len(), originals.len());
    for (original, restored) in originals.into_iter().zip(restored) {
        let (original, restored) = (normalize_object(original), normalize_object(restored));
        assert!(original == restored, "{original}\nwas restored as\n{restored}");
    }
}
