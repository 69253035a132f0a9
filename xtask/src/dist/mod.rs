//! `cargo xtask dist`: builds the release artifacts.

mod krew;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use fs_err as fs;

use crate::cluster::chart;
use crate::image::Image;
use crate::install::conda;
use crate::process::{RunCommand, cmd};
use crate::workspace::{self, AGENT, Architecture, Build, CONTROLLER, PLUGIN, Profile};
use crate::{files, generate};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The registry in the chart's default values.
const DEFAULT_REGISTRY: &str = "localhost";

#[derive(Args)]
pub struct Options {
    /// The registry that the images will be pushed to, such as registry.example.com/security
    #[arg(long, default_value = DEFAULT_REGISTRY, value_parser = parse_registry)]
    registry: String,
    /// The architectures, separated by commas
    #[arg(long, value_delimiter = ',', default_value = Architecture::NATIVE.name())]
    arch: Vec<Architecture>,
    /// The base URL that will serve the artifacts, for the krew manifest
    #[arg(long, default_value = ".", hide_default_value = true)]
    url: String,
}

pub fn run(options: &Options) -> Result<()> {
    let temp_dir = workspace::create_temp_dir()?;
    let dir = &temp_dir.path().join("dist");
    let chart = package_chart(&options.registry, dir)?;
    files::write(
        &dir.join(format!("palisade-{VERSION}.yaml")),
        generate::render_manifests(&chart)?,
    )?;

    let architectures: BTreeSet<_> = options.arch.iter().copied().collect();
    let builds = architectures
        .iter()
        .map(|architecture| Build::compile_product(Profile::Dist(*architecture)));
    let builds = builds.collect::<Result<Vec<_>>>()?;
    let builds: Vec<_> = architectures.into_iter().zip(&builds).collect();
    for name in [AGENT, CONTROLLER] {
        let archive = dir.join(format!("{name}-{VERSION}.oci.tar"));
        Image { reference: format_image_reference(&options.registry, name), archive }
            .pack_program(name, &builds)?;
    }
    let mut downloads = Vec::new();
    for (architecture, build) in builds {
        let name = format!("palisade-{VERSION}-linux-{}.tar.gz", architecture.name());
        pack_programs(build, &dir.join(&name))?;
        downloads.push(krew::Download {
            architecture,
            url: format!("{}/{name}", options.url.trim_end_matches('/')),
            sha256: files::compute_sha256(&dir.join(name))?,
        });
    }
    files::write(&dir.join("krew-palisade.yaml"), krew::render_manifest(&downloads))?;

    let names = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name()));
    let names = names.collect::<Result<BTreeSet<_>>>()?;
    let checksums = cmd!("sha256sum").args(names).current_dir(dir).read_stdout()?;
    files::write(&dir.join("SHA256SUMS"), &checksums)?;

    let dist = workspace::target_dir().join("dist");
    files::remove_tree(&dist)?;
    fs::rename(dir, &dist)?;
    print!("In {}:\n{checksums}", dist.display());
    Ok(())
}

fn format_image_reference(registry: &str, program: &str) -> String {
    format!("{registry}/{program}:{VERSION}")
}

fn parse_registry(text: &str) -> Result<String> {
    let is_allowed = |character: char| {
        character.is_ascii_lowercase() || character.is_ascii_digit() || "._-:".contains(character)
    };
    let text = text.trim_end_matches('/');
    ensure!(
        text.split('/').all(|part| !part.is_empty() && part.chars().all(is_allowed)),
        "expected HOST[:PORT][/PATH], in lower case and with no scheme"
    );
    Ok(text.to_owned())
}

/// Packages the chart with the images in `registry` as defaults, so that it installs with no
/// values.
fn package_chart(registry: &str, dir: &Path) -> Result<PathBuf> {
    let source = workspace::create_temp_dir()?;
    files::copy_tree(&chart::source_path(), source.path())?;
    let values = source.path().join("values.yaml");
    fs::write(&values, replace_registry(fs::read_to_string(&values)?, registry)?)?;
    cmd!(conda::HELM.get_program_path("helm")?, "package", source.path(), "--destination", dir)
        .args(["--version", VERSION, "--app-version", VERSION])
        .run_silently()?;
    Ok(dir.join(format!("palisade-{VERSION}.tgz")))
}

fn replace_registry(values: String, registry: &str) -> Result<String> {
    [AGENT, CONTROLLER].into_iter().try_fold(values, |values, name| {
        let default_reference = format_image_reference(DEFAULT_REGISTRY, name);
        ensure!(
            values.contains(&default_reference),
            "deploy/chart/values.yaml does not contain the image {default_reference}"
        );
        Ok(values.replace(&default_reference, &format_image_reference(registry, name)))
    })
}

fn pack_programs(build: &Build, archive: &Path) -> Result<()> {
    let temp_dir = workspace::create_temp_dir()?;
    let dir = &temp_dir.path().join("contents");
    for name in [AGENT, CONTROLLER, PLUGIN] {
        files::link_or_copy(build.get_program_path(name)?, &dir.join(name))?;
    }
    for license in ["LICENSE", "agent-ebpf/LICENSE-GPL", "agent-ebpf/LICENSE-MIT"] {
        files::link_or_copy(&workspace::root().join(license), &dir.join(license))?;
    }
    files::create_tar(dir, archive)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_registry_of_both_images() {
        let values = fs::read_to_string(chart::source_path().join("values.yaml")).unwrap();
        let values =
            replace_registry(values, &parse_registry("example.com:5000/team/").unwrap()).unwrap();
        for name in [AGENT, CONTROLLER] {
            assert!(values.contains(&format!("image: example.com:5000/team/{name}:{VERSION}\n")));
        }
    }

    #[test]
    fn rejects_invalid_registry() {
        for invalid in ["", "https://example.com", "example.com/Team", "a b", "a\nb: c", "/team"] {
            assert!(parse_registry(invalid).is_err(), "{invalid:?}");
        }
    }
}
