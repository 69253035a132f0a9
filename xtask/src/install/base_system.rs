//! The packages and post-install setup that every Debian root filesystem needs.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use fs_err as fs;

use crate::files;

/// Packages that every Debian system has, and that other packages therefore do not declare as
/// dependencies.
pub const BASE_PACKAGES: &[&str] = &[
    "base-files",
    "base-passwd",
    "bash",
    "coreutils",
    "dash",
    "findutils",
    "grep",
    "libc-bin",
    "mount",
    "sed",
    "util-linux",
];

/// Performs the setup in `root` that the maintainer scripts of the packages would do.
pub fn configure_root(root: &Path) -> Result<()> {
    for dir in ["dev", "etc", "proc", "root", "run", "sys", "var"] {
        fs::create_dir_all(root.join(dir))?;
    }
    create_sticky_dir(&root.join("tmp"))?;
    for file in ["passwd", "group"] {
        let master = root.join(format!("usr/share/base-passwd/{file}.master"));
        fs::copy(master, root.join("etc").join(file))?;
    }
    files::remove_tree(&root.join("var/run"))?;
    files::symlink("../run", &root.join("var/run"))
}

/// Creates a world-writable directory with the sticky bit, like `/tmp`.
pub fn create_sticky_dir(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)?;
    Ok(fs::set_permissions(dir, Permissions::from_mode(0o1777))?)
}
