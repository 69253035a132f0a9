//! The test cluster's Git remote, and the GitRepoConfig that refers to it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::chart::NAMESPACE;
use super::kubectl::Kubectl;
use super::node::Node;
use super::shell::NodeShell;
use crate::process::{RunCommand, cmd};
use crate::wait;

const REPOSITORY_DIR: &str = "audit.git";
const BRANCH: &str = "main";

/// A bare repository that `git daemon` serves on the host node.
pub struct AuditRepository {
    base_directory: PathBuf,
}

impl AuditRepository {
    pub(super) fn new(cluster_directory: &Path) -> Self {
        Self { base_directory: cluster_directory.to_owned() }
    }

    /// The path of the bare repository.
    pub fn path(&self) -> PathBuf {
        self.base_directory.join(REPOSITORY_DIR)
    }

    pub(super) fn serve(&self, host: &NodeShell) -> Result<()> {
        let repository = self.path();
        cmd!("git", "init", "--bare", "--template=", "--initial-branch", BRANCH, repository)
            .run_silently()?;
        let arguments = [
            "daemon",
            &format!("--listen={}", Node::Host.address()),
            "--export-all",
            "--enable=receive-pack",
            &format!("--base-path={}", self.base_directory.display()),
            "--strict-paths",
            &repository.to_string_lossy(),
        ];
        host.start_daemon("git", arguments)
    }

    pub(super) fn apply_config(&self, kubectl: &Kubectl) -> Result<()> {
        let config = json!({
            "apiVersion": "configbutler.ai/v1alpha1",
            "kind": "GitRepoConfig",
            "metadata": {"namespace": NAMESPACE, "name": "audit"},
            "spec": {
                "repoUrl": format!("git://{}/{REPOSITORY_DIR}", Node::Host.address()),
                "branch": BRANCH,
                "accessPolicy": {"allowClusterRules": true},
            },
        });
        // Retries, because the webhook's Service endpoints can lag behind its pod's readiness.
        wait::wait_until("the test cluster's GitRepoConfig", 60, || {
            kubectl
                .build_command(&["apply", "-f", "-"])
                .run_with_stdin(&config.to_string())
                .map(drop)
        })
    }
}
