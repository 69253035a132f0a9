//! Checked-in files that are generated from source.

mod reference;

use std::path::Path;

use anyhow::{Result, ensure};

use crate::cluster::chart;
use crate::files;
use crate::install::conda;
use crate::process::{RunCommand, cmd};
use crate::workspace::{self, AGENT, Build, CONTROLLER, PLUGIN, Profile};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Write,
    Check,
}

/// Generates the CRDs and reference pages from the programs, and plain manifests from the chart.
pub fn generate_all(mode: Mode) -> Result<()> {
    let build = Build::compile_product(Profile::Dev)?;
    let update =
        |path, text: &str| write_or_check(mode, path, text.as_bytes(), "cargo xtask generate");
    let crds = cmd!(build.get_program_path(CONTROLLER)?, "crds").read_stdout()?;
    update("deploy/chart/crds/crds.yaml", &crds)?;
    update("deploy/manifests/palisade.yaml", &render_manifests(&chart::source_path())?)?;
    update("docs/reference/resources.md", &reference::render_resources(&crds)?)?;
    let programs = [
        ("kubectl palisade", build.get_program_path(PLUGIN)?),
        (AGENT, build.get_program_path(AGENT)?),
    ];
    update("docs/reference/commands.md", &reference::render_commands(&programs)?)
}

/// Renders `chart` with its default values, for `kubectl apply`.
pub fn render_manifests(chart: &Path) -> Result<String> {
    // Without Helm, hook resources would run as soon as they are applied.
    let rendered = cmd!(conda::HELM.get_program_path("helm")?, "template", chart::RELEASE, chart)
        .args(["--namespace", chart::NAMESPACE, "--include-crds", "--no-hooks"])
        .read_stdout()?;
    Ok(format!(
        "# Generated from deploy/chart.
apiVersion: v1
kind: Namespace
metadata:
  name: {}
  labels:
    pod-security.kubernetes.io/enforce: privileged
{rendered}",
        chart::NAMESPACE
    ))
}

/// Writes `contents` to the checked-in file at `path`, or in [`Mode::Check`] fails if the file
/// differs. `command` is the regeneration command that the error suggests.
pub fn write_or_check(
    mode: Mode,
    path: impl AsRef<Path>,
    contents: &[u8],
    command: &str,
) -> Result<()> {
    let path = path.as_ref();
    let file = workspace::root().join(path);
    if fs_err::read(&file).is_ok_and(|current| current == contents) {
        return Ok(());
    }
    ensure!(mode == Mode::Write, "{} is out of date; run `{command}`", path.display());
    eprintln!("Writing {}", path.display());
    files::write(&file, contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_mode_rejects_stale_file_without_modifying_it() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("crds.yaml");
        write_or_check(Mode::Write, &file, b"old", "regenerate").unwrap();
        assert!(write_or_check(Mode::Check, &file, b"new", "regenerate").is_err());
        write_or_check(Mode::Check, &file, b"old", "regenerate").unwrap();
    }
}
