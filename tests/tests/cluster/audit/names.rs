//! Object names and user names are escaped in paths and commit messages.

use std::fs;

use palisade_tests::{Subject, create_temp_directory, manifest::build_list, tls::load_cluster_ca};
use serde_json::json;

use super::{build_config_map, create_namespace_and_server, wait_until_synced};

#[test]
#[ignore = "needs a cluster"]
fn every_object_name_maps_to_distinct_file_that_checks_out() {
    let (ns, server) = create_namespace_and_server("names");
    server.watch(&ns, json!({"path": "clusters/a"}), &["roles"]);
    let (long, multibyte) = ("a".repeat(252), "é".repeat(126));
    let longest = [format!("{long}b"), format!("{long}c"), multibyte];
    let special_names =
        [".git", ".GIT ", "git~1", "...", r"..\..\up", "a\n\nUID: forged", "-rf", "\u{1b}[2J"];
    let mut names: Vec<_> =
        special_names.into_iter().chain(longest.iter().map(String::as_str)).collect();
    let build_role = |name| json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": name}});
    let roles = names.iter().copied().chain(["last"]).map(build_role);
    ns.kubectl("create -f -").input(build_list(roles)).expect_success();
    let directory = format!("clusters/a/rbac.authorization.k8s.io/v1/roles/{}", ns.name);
    server.wait_for_file(&format!("{directory}/last.yaml"));

    let checkout = create_temp_directory();
    server
        .git("--work-tree")
        .arg(checkout.path().display())
        .args("checkout main -- .")
        .expect_success();
    let mut checked_out_names = Vec::new();
    for file in fs::read_dir(checkout.path().join(directory)).unwrap() {
        let text = fs::read_to_string(file.unwrap().path()).unwrap();
        let role: serde_json::Value = serde_saphyr::from_str(&text).unwrap();
        checked_out_names.push(role["metadata"]["name"].as_str().unwrap().to_owned());
    }
    names.push("last");
    names.sort_unstable();
    checked_out_names.sort_unstable();
    assert_eq!(checked_out_names, names);
    assert_eq!(server.list_files().len(), names.len());
    assert_eq!(
        server.list_commits().iter().find(|commit| commit.get_trailer("UID") == Some("forged")),
        None
    );
}

#[test]
#[ignore = "needs a cluster"]
fn user_name_cannot_forge_trailer_or_email() {
    let (ns, server) = create_namespace_and_server("users");
    server.watch(&ns, json!({}), &["configmaps"]);
    let dir = create_temp_directory();
    let identity = dir.path().join("user.pem");
    // Unlike an impersonation header, a client certificate allows any character in the user name.
    for (object, user) in [("a", "eve <ceo@a.test>\n\nGap: forged"), ("b", "bob@a.test")] {
        let (certificate, key) = load_cluster_ca().issue(Subject::administrator(user));
        fs::write(&identity, certificate + &key).unwrap();
        let create = ns.kubectl("create -f -").input(build_config_map(object, json!({})));
        let create = create.arg(format!("--client-certificate={}", identity.display()));
        create.arg(format!("--client-key={}", identity.display())).expect_success();
    }
    wait_until_synced(&ns, &server);

    let [eve, bob] = ["a", "b"]
        .map(|name| server.wait_for_commit(&format!("[CREATE] v1/configmaps/{}/{name}", ns.name)));
    assert_eq!(eve.author, r"eve \u{3c}ceo@a.test\u{3e}\u{a}\u{a}Gap: forged");
    assert_eq!((&*eve.email, eve.get_trailer("Gap")), ("noreply@palisade.invalid", None));
    assert_eq!((&*bob.author, &*bob.email), ("bob@a.test", "bob@a.test"));
}
