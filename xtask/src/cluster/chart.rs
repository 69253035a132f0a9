//! Installs Palisade in the test cluster with Helm.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;

use super::kubectl::Kubectl;
use crate::files;
use crate::image::ProductImages;
use crate::process::{RunCommand, cmd};
use crate::workspace::{self, AGENT, CONTROLLER};

/// The name of the Helm release.
pub const RELEASE: &str = "palisade";
/// The namespace of the Helm release.
pub const NAMESPACE: &str = "palisade-system";

/// The chart's directory in the working tree.
pub fn source_path() -> PathBuf {
    workspace::root().join("deploy/chart")
}

/// The values file for a test cluster.
pub fn test_values_path() -> PathBuf {
    workspace::root().join("deploy/lab-values.yaml")
}

/// A cluster's `helm` wrapper script.
pub struct Helm {
    wrapper: PathBuf,
    kubectl: Kubectl,
}

impl Helm {
    pub(super) fn new(cluster_directory: &Path) -> Self {
        Self { wrapper: cluster_directory.join("helm"), kubectl: Kubectl::new(cluster_directory) }
    }

    /// Installs or upgrades the working tree's chart with `images`, and waits until it is ready.
    pub(super) fn install(&self, images: &ProductImages, helm_values: &[&str]) -> Result<()> {
        let helm = |action| cmd!(self.wrapper, action, RELEASE, "--namespace", NAMESPACE);
        if helm("status").run_silently().is_ok() {
            // Helm installs CRDs but never upgrades them.
            let mut apply =
                self.kubectl.build_command(&["apply", "--server-side", "--force-conflicts", "-f"]);
            apply.arg(source_path().join("crds")).run_silently()?;
        }
        helm("upgrade")
            .arg(source_path())
            .args([
                "--install",
                "--create-namespace",
                "--force-conflicts",
                "--wait",
                "--timeout=4m",
            ])
            .arg("--values")
            .arg(test_values_path())
            .arg(format!("--set=agent.image={}", images.agent.reference))
            .arg(format!("--set=controller.image={}", images.controller.reference))
            .args(helm_values.iter().map(|value| format!("--set={value}")))
            .run_silently()
            .with_context(|| {
                let pods = self
                    .kubectl
                    .build_command(&["get", "pods", "--namespace", NAMESPACE, "-owide"])
                    .read_stdout();
                format!(
                    "chart installation failed; pods in {NAMESPACE}:\n{}",
                    pods.unwrap_or_default()
                )
            })
    }

    /// Packages the chart in `chart_directory` with `images` as its defaults, as a release does.
    /// The package goes into the new directory `output_directory`, and its path is returned.
    pub fn package_chart(
        &self,
        chart_directory: &Path,
        images: &ProductImages,
        output_directory: &Path,
    ) -> Result<PathBuf> {
        let chart_copy = workspace::create_temp_dir()?;
        files::copy_tree(chart_directory, chart_copy.path())?;
        let values_path = chart_copy.path().join("values.yaml");
        let mut values = fs::read_to_string(&values_path)?;
        for (program, image) in [(AGENT, &images.agent), (CONTROLLER, &images.controller)] {
            let prefix = format!("localhost/{program}:");
            let default_image = values.split_whitespace().find(|token| token.starts_with(&prefix));
            let default_image = default_image.with_context(|| {
                format!("values.yaml in {} names no image {prefix}TAG", chart_directory.display())
            })?;
            values = values.replace(default_image, &image.reference);
        }
        fs::write(&values_path, values)?;

        cmd!(self.wrapper, "package", chart_copy.path(), "--destination", output_directory)
            .run_silently()?;
        let package = fs::read_dir(output_directory)?.next().context("helm wrote no package")?;
        Ok(package?.path())
    }

    /// Installs the chart `package` with the values in `values_file`, and waits until it is ready.
    pub fn install_package(&self, package: &Path, values_file: &Path) -> Result<()> {
        eprintln!("Installing {}", package.display());
        cmd!(self.wrapper, "install", RELEASE, package, "--values", values_file)
            .args(["--namespace", NAMESPACE, "--create-namespace", "--wait", "--timeout=4m"])
            .run_silently()
    }
}
