//! The documented installation from source: a release build, a real registry, and Helm.

use std::{fs, os::unix::fs::symlink, process::Command};

use palisade_tests::{
    Verdict, get_cluster_directory, get_workspace_root, installation::wait_until_runtime_ready,
    manifest::*,
};
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};
use serde_json::json;

use super::{
    code_blocks::{Example, INSTALL_PAGE, list_pages, read_examples},
    example_runner::ExampleRunner,
};

/// Replaces the registry in the docs. containerd uses plain HTTP only for this host.
const REGISTRY: &str = "localhost:5000";

/// Skipped here, because `.ci/run` runs the README's two commands.
const README: &str = "README.md";

#[test]
#[ignore = "needs a cluster"]
fn dist_source_install_and_documented_cargo_commands_succeed() {
    let runner = ExampleRunner::new();
    let home = runner.home.path();
    symlink(get_workspace_root().join("target"), home.join("target")).unwrap();
    let storage = json!({"filesystem": {"rootdirectory": home.join("registry")}});
    let config = json!({"version": "0.1", "storage": storage, "http": {"addr": REGISTRY}});
    runner.write_file("registry.yaml", config);
    let _registry = runner.build_shell_command("exec docker-registry serve registry.yaml").start();
    fs::create_dir_all(home.join(".config/containers")).unwrap();
    let trust = json!({"default": [{"type": "insecureAcceptAnything"}]});
    runner.write_file(".config/containers/policy.json", trust);
    let registries_config = format!("[[registry]]\nlocation = '{REGISTRY}'\ninsecure = true\n");
    runner.write_file(".config/containers/registries.conf", registries_config);

    for Example { command, output } in read_examples(INSTALL_PAGE) {
        let mut command = command.replace("registry.example.com", REGISTRY);
        let is_install = command.starts_with("helm install");
        if is_install && !capability_is_in_bounding_set(CapabilitySet::SYS_RESOURCE).unwrap() {
            command += " --set-json agent.extraCapabilities=[]";
        }
        if command.starts_with("cargo ") {
            run_in_workspace(&runner, &command);
        } else {
            runner.run_example(&Example { command, output });
        }
        if is_install {
            break;
        }
    }
    wait_until_runtime_ready();
    let pod = runner.protect_web("web");
    assert_eq!(runner.ns.exec(&pod, ID), Verdict::Blocked);
    runner.build_shell_command("cd target/dist && sha256sum --check SHA256SUMS").expect_success();

    for page in list_pages().iter().filter(|page| ![INSTALL_PAGE, README].contains(&page.as_str()))
    {
        for example in read_examples(page).iter().filter(|example| example.needs_build()) {
            run_in_workspace(&runner, &example.command);
        }
    }
    let status = runner.build_shell_command(".cargo/bin/kubectl-palisade status").expect_success();
    assert!(status.contains("deployment/web"), "{status}");
}

/// Runs `command` in the workspace root, outside the test cluster, which cannot download crates.
fn run_in_workspace(runner: &ExampleRunner, command: &str) {
    let command = command.replace("target/cluster", &get_cluster_directory().to_string_lossy());
    let mut shell = Command::new("bash");
    shell.args(["-c", &command]).current_dir(get_workspace_root());
    shell.env("CARGO_INSTALL_ROOT", runner.home.path().join(".cargo"));
    assert!(shell.status().unwrap().success(), "{command}");
}
