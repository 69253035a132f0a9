//! `kubectl`, as the cluster's administrator.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::process::{RunCommand, cmd};

/// A cluster's `kubectl` wrapper script.
#[derive(Clone)]
pub struct Kubectl {
    wrapper: PathBuf,
}

impl Kubectl {
    pub(super) fn new(cluster_directory: &Path) -> Self {
        Self { wrapper: cluster_directory.join("kubectl") }
    }

    /// Builds the command `kubectl ARGUMENTS...`.
    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut kubectl = cmd!(self.wrapper);
        kubectl.args(arguments);
        kubectl
    }

    /// Runs `kubectl ARGUMENTS...`, and discards its output on success.
    pub fn run(&self, arguments: &[&str]) -> Result<()> {
        self.build_command(arguments).run_silently()
    }

    /// Evaluates the JSONPath `template` on the output of `kubectl get OBJECT...`.
    pub fn query_jsonpath(&self, object: &[&str], template: &str) -> Result<String> {
        let output = format!("--output=jsonpath={template}");
        self.build_command(&["get", &output]).args(object).read_stdout()
    }
}
