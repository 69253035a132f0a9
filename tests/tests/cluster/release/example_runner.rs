//! Runs documented commands in a shell with a temporary home directory and its own namespace.

use std::fs;

use anyhow::ensure;
use palisade_tests::{
    CommandBuilder, CommandOutput, Namespace, Node, build_cluster_command, create_temp_directory,
    get_workspace_root, manifest::*, wait_until,
};
use tempfile::TempDir;

use super::code_blocks::Example;

/// The namespace names in the docs, which are replaced with the runner's namespace.
const NAMESPACES: [&str; 2] = ["shop", "production"];

pub struct ExampleRunner {
    pub ns: Namespace,
    pub home: TempDir,
}

impl ExampleRunner {
    pub fn new() -> Self {
        let runner =
            Self { ns: Namespace::new("manual", Node::Host), home: create_temp_directory() };
        let setup_script = format!(
            "mkdir -p .cargo/bin && cp -r '{}/deploy' . && KUBECONFIG=../kubeconfig kubectl config view \
             --flatten >config && kubectl config set-context --current --namespace {}",
            get_workspace_root().display(),
            runner.ns.name
        );
        runner.build_shell_command(&setup_script).expect_success();
        runner
    }

    pub fn build_shell_command(&self, command: &str) -> CommandBuilder {
        let environment =
            r#"cd "$0"; export HOME=$0 KUBECONFIG=$0/config PATH=$0/../plugins:$PATH"#;
        let bash = build_cluster_command("exec", "bash -o pipefail -c")
            .arg(format!("{environment}\n{command}"));
        // Standard input confirms any prompt.
        bash.arg(self.home.path().display()).input("y\n")
    }

    pub fn write_file(&self, name: &str, text: impl ToString) {
        fs::write(self.home.path().join(name), text.to_string()).unwrap();
    }

    /// Retries the command until it behaves as documented, since the docs do not state how long a
    /// step takes.
    pub fn run_example(&self, Example { command, output: expected }: &Example) {
        let mut command_line = command.replace("sudo ", "");
        for name in NAMESPACES {
            command_line = command_line.replace(name, &self.ns.name);
        }
        if command_line.contains("--watch") {
            command_line = format!("timeout 1 {command_line}; test $? = 124");
        }
        wait_until(command, || {
            let CommandOutput { code, stdout, stderr } =
                self.build_shell_command(&command_line).output();
            let is_expected = match expected {
                None => code == Some(0),
                Some(expected) => [&stdout, &stderr]
                    .iter()
                    .any(|actual| normalize_output(actual) == normalize_output(expected)),
            };
            ensure!(
                is_expected,
                "the command exited with {code:?} and printed:\n{stdout}\n{stderr}"
            );
            Ok(())
        });
    }

    /// Creates the Deployment `web`, bound to a new policy `name`, and returns the name of its pod.
    pub fn protect_web(&self, name: &str) -> String {
        let ns = &self.ns;
        ns.apply(&build_policy(name, "protect", &[SLEEP]));
        ns.apply(&with_policy_label(
            ns.build_workload("Deployment", "web", build_sleep_pod_spec()),
            name,
        ));
        ns.wait_until_enforced(name, 1);
        ns.wait_for_pod("web")
    }
}

/// Splits `output` into words, without ages and backend names, which vary between runs.
fn normalize_output(output: &str) -> Vec<&str> {
    let is_age =
        |word: &str| word.strip_suffix('s').is_some_and(|seconds| seconds.parse::<u32>().is_ok());
    output
        .split_whitespace()
        .filter(|word| !is_age(word) && !["kill", "lsm"].contains(word))
        .collect()
}
