//! A minimal Debian system that is the root filesystem of VMs and provides tools for this machine.

use std::path::PathBuf;

use anyhow::Result;

use super::base_system::{BASE_PACKAGES, configure_root};
use super::debian::{STABLE_SUITE, Suite, write_launcher};
use super::get_or_install;
use crate::files;
use crate::process::find_executable;

const PACKAGES: &[&str] = &[
    "bpftool",
    "dpkg",
    "dropbear-bin",
    "e2fsprogs",
    "iproute2",
    "iptables",
    "kmod",
    "libseccomp2",
    "ncurses-base",
    "procps",
    "tmux",
];

pub const IPTABLES: [&str; 3] = ["iptables", "iptables-restore", "iptables-save"];

const TOOLS: &[&str] = &[
    "usr/bin/dbclient",
    "usr/bin/dropbearkey",
    "usr/bin/ip",
    "usr/bin/tmux",
    "usr/sbin/bpftool",
    "usr/sbin/depmod",
    "usr/sbin/mkfs.ext4",
];

pub fn ensure_installed() -> Result<PathBuf> {
    get_or_install("userland", (BASE_PACKAGES, PACKAGES, TOOLS, IPTABLES), |root| {
        Suite::open(STABLE_SUITE)?.unpack_closure(&[BASE_PACKAGES, PACKAGES].concat(), root)?;
        configure_root(root)?;
        for name in IPTABLES {
            let program = format!("usr/sbin/{name}");
            files::symlink("xtables-nft-multi", &root.join(&program))?;
            let extensions = ("XTABLES_LIBDIR", "usr/lib/x86_64-linux-gnu/xtables");
            write_launcher(root, &program, &[extensions])?;
        }
        TOOLS.iter().try_for_each(|program| write_launcher(root, program, &[]))
    })
}

/// Returns the path of a tool whose version is irrelevant, preferring the one on `PATH`.
pub fn get_tool_path(name: &str) -> Result<PathBuf> {
    find_executable(name).map_or_else(|| Ok(ensure_installed()?.join("launchers").join(name)), Ok)
}
