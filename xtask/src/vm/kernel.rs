//! Debian kernels, with an initrd and a modules disk for booting a VM.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fs_err as fs;

use super::create_disk_image;
use crate::files;
use crate::install::debian::{self, STABLE_SUITE, Suite};
use crate::install::{get_or_install, tools_rootfs};
use crate::process::{RunCommand, cmd};

const INIT_SCRIPT: &str = include_str!("../../scripts/guest-init");

/// Modules that the initrd loads before mounting the root, unless they are built in.
const BOOT_MODULES: &[&str] = &["virtio_pci", "virtio_blk", "ext4", "overlay"];

/// The cloud flavor is a third of the size, because it omits drivers that no VM needs.
const METAPACKAGE: &str = "linux-image-cloud-amd64";

/// A Linux version that a VM can boot.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kernel {
    /// Debian 11
    #[value(name = "5.10")]
    V5_10,
    /// Debian 12
    #[value(name = "6.1")]
    V6_1,
    /// Debian 13
    #[value(name = "6.12")]
    V6_12,
    /// Debian unstable's current kernel, which is preemptible: 7.2 or later
    #[value(name = "7.2")]
    V7_2,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Kernel {
    fn suite(self) -> &'static str {
        match self {
            Self::V5_10 => "bullseye",
            Self::V6_1 => "bookworm",
            Self::V6_12 => "trixie",
            Self::V7_2 => "sid",
        }
    }

    /// Installs the kernel, and returns a directory with `vmlinuz`, `initrd` and `modules.ext4`.
    pub fn install(self) -> Result<PathBuf> {
        get_or_install(&format!("linux-{self}"), (INIT_SCRIPT, BOOT_MODULES), |dir| {
            let suite = Suite::open(self.suite())?;
            let image = suite.list_dependencies(METAPACKAGE, "linux-image-")?.pop();
            let image = image.with_context(|| format!("{METAPACKAGE} depends on no kernel"))?;
            let release = image.trim_start_matches("linux-image-");
            // After Debian 13, the image's files are in its dependencies.
            let parts = suite.list_dependencies(&image, "linux-")?;
            let parts = parts.iter().filter(|package| package.ends_with(release));
            let root = dir.join("unpacked");
            suite.unpack(&parts.chain([&image]).map(String::as_str).collect::<Vec<_>>(), &root)?;
            cmd!(tools_rootfs::get_tool_path("depmod")?, "--basedir", root, release)
                .run_silently()?;

            let find_file = |name: &str| {
                let in_modules = root.join("usr/lib/modules").join(release).join(name);
                if in_modules.exists() {
                    in_modules
                } else {
                    root.join(format!("boot/{name}-{release}"))
                }
            };
            if self == Self::V7_2 {
                check_preemptible(release, &fs::read_to_string(find_file("config"))?)?;
            }
            fs::copy(find_file("vmlinuz"), dir.join("vmlinuz"))?;
            write_initrd(&root, release, &dir.join("initrd"))?;
            create_disk_image(&root.join("usr/lib/modules"), "512M", &dir.join("modules.ext4"))?;
            files::remove_tree(&root)
        })
    }
}

/// Fails unless the kernel `release`, built with `config`, can skip a preempted `tp_btf` program.
fn check_preemptible(release: &str, config: &str) -> Result<()> {
    ensure!(
        config.lines().any(|line| matches!(line, "CONFIG_PREEMPT=y" | "CONFIG_PREEMPT_LAZY=y")),
        "Linux {release} is not preemptible: expected CONFIG_PREEMPT or CONFIG_PREEMPT_LAZY"
    );
    Ok(())
}

fn write_initrd(root: &Path, release: &str, initrd: &Path) -> Result<()> {
    let staging = root.join("initrd");
    let busybox = debian::install_package(STABLE_SUITE, "busybox-static")?.join("usr/bin/busybox");
    files::link_or_copy(&busybox, &staging.join("bin/busybox"))?;
    files::write_script(&staging.join("init"), INIT_SCRIPT)?;

    let modules = Path::new("lib/modules").join(release);
    let dependencies = fs::read_to_string(root.join(&modules).join("modules.dep"))?;
    let mut loadable = Vec::new();
    let mut required_paths = vec!["modules.dep"];
    for line in dependencies.lines() {
        let (path, dependency_paths) = line.split_once(':').context("modules.dep is malformed")?;
        if let Some(name) = BOOT_MODULES.iter().find(|name| path.contains(&format!("/{name}.ko"))) {
            loadable.push(*name);
            required_paths.extend(dependency_paths.split_whitespace().chain([path]));
        }
    }
    for path in required_paths {
        files::link_or_copy(&root.join(&modules).join(path), &staging.join(&modules).join(path))?;
    }
    files::write(&staging.join("boot-modules"), loadable.join("\n"))?;

    let listing = cmd!(busybox, "find", ".").current_dir(&staging).read_stdout()?;
    cmd!(busybox, "cpio", "-o", "-H", "newc", "-F", initrd)
        .current_dir(&staging)
        .run_with_stdin(&listing)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejects_kernel_that_is_not_preemptible() {
        check_preemptible("7.2", "CONFIG_PREEMPT_BUILD=y\nCONFIG_PREEMPT_LAZY=y\n").unwrap();
        let config = "# CONFIG_PREEMPT is not set\nCONFIG_PREEMPT_VOLUNTARY=y\n";
        let error = check_preemptible("7.2", config).unwrap_err().to_string();
        assert!(error.starts_with("Linux 7.2 is not preemptible"), "{error}");
    }
}
