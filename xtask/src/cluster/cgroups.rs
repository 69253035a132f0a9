//! The cgroup, one per hierarchy, that contains all processes of a test cluster.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;

use crate::wait;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// The child cgroup of the node's daemons. On cgroup v2 a parent cannot contain processes.
const SYSTEM_CGROUP: &str = "system";

#[derive(Debug, PartialEq)]
pub struct Hierarchy {
    /// The filesystem type, options and mount point, as arguments for `mount`.
    pub mount: String,
    /// The parent of the test cluster's cgroup.
    parent: PathBuf,
}

pub fn list_hierarchies() -> Result<Vec<Hierarchy>> {
    Ok(parse_hierarchies(
        &fs::read_to_string("/proc/self/cgroup")?,
        &fs::read_to_string("/proc/mounts")?,
    ))
}

fn parse_hierarchies(memberships: &str, mounts: &str) -> Vec<Hierarchy> {
    let hierarchy = |membership: &str| {
        let (controllers, own_cgroup) = membership.split_once(':')?.1.split_once(':')?;
        let (fs_type, option) = match controllers.split(',').next()? {
            "" => ("cgroup2", "rw"),
            first => ("cgroup", first),
        };
        let path =
            mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
                [_, path, mount_fs_type, options, ..] => (mount_fs_type == fs_type
                    && path.starts_with(CGROUP_ROOT)
                    && options.split(',').any(|mount_option| mount_option == option))
                .then_some(path),
                _ => None,
            })?;
        let options = match controllers {
            "" => "rw".to_owned(),
            named if named.starts_with("name=") => format!("none,{named}"),
            _ => controllers.to_owned(),
        };
        // Nesting under the caller's cgroup keeps the caller's resource limits. Pure cgroup v2
        // forbids that, because a cgroup that contains processes cannot delegate controllers.
        let relative_parent =
            if path == CGROUP_ROOT { "" } else { own_cgroup.trim_start_matches('/') };
        Some(Hierarchy {
            mount: format!("{fs_type} {options} {path}"),
            parent: Path::new(path).join(relative_parent),
        })
    };
    memberships.lines().filter_map(hierarchy).collect()
}

impl Hierarchy {
    pub fn child_path(&self, name: &str) -> PathBuf {
        self.parent.join(name)
    }

    pub fn is_unified(&self) -> bool {
        self.mount.starts_with("cgroup2 ")
    }
}

pub fn create(cgroup: &Path) -> Result<()> {
    for dir in [cgroup, &cgroup.join(SYSTEM_CGROUP)] {
        fs::create_dir_all(dir)?;
        // A new v1 cpuset accepts no process until its CPUs and memory nodes are set.
        if !dir.join("cgroup.controllers").exists() && dir.join("cpuset.cpus").exists() {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(dir.join(file), fs::read(dir.join("..").join(file))?)?;
            }
        }
    }
    Ok(())
}

/// Moves the processes in `cgroup` to [`SYSTEM_CGROUP`], and enables all controllers for children.
pub fn delegate_controllers(cgroup: &Path) -> Result<()> {
    for pid in fs::read_to_string(cgroup.join("cgroup.procs"))?.lines() {
        fs::write(cgroup.join(SYSTEM_CGROUP).join("cgroup.procs"), pid)?;
    }
    let controllers = fs::read_to_string(cgroup.join("cgroup.controllers")).unwrap_or_default();
    for controller in controllers.split_whitespace() {
        fs::write(cgroup.join("cgroup.subtree_control"), format!("+{controller}"))?;
    }
    Ok(())
}

/// Whether `pid` is in `cgroup` or in its [`SYSTEM_CGROUP`] child.
pub fn contains_process(cgroup: &Path, pid: &str) -> bool {
    [cgroup, &cgroup.join(SYSTEM_CGROUP)].iter().any(|dir| {
        fs::read_to_string(dir.join("cgroup.procs"))
            .is_ok_and(|pids| pids.lines().any(|member_pid| member_pid == pid))
    })
}

/// Removes `cgroup` and its descendants, after waiting for their processes to exit.
pub fn remove(cgroup: &Path) -> Result<()> {
    wait::wait_until("the test cluster's processes to exit", 60, || remove_recursively(cgroup))
        .context("the test cluster's cgroups are still in use; stop their processes and retry")
}

fn remove_recursively(cgroup: &Path) -> Result<()> {
    if !cgroup.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_recursively(&entry.path())?;
        }
    }
    Ok(fs::remove_dir(cgroup)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_hierarchy(mount: &str, parent: &str) -> Hierarchy {
        Hierarchy { mount: mount.to_owned(), parent: parent.into() }
    }

    #[test]
    fn hybrid_hierarchy_nests_under_caller_cgroup() {
        let mounts = "cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0\n\
                      cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0\n\
                      cgroup /sys/fs/cgroup/systemd cgroup rw,xattr,name=systemd 0 0\n\
                      cgroup2 /sys/fs/cgroup/unified cgroup2 rw,relatime 0 0";
        assert_eq!(
            parse_hierarchies("3:rdma:/\n2:cpu,cpuacct:/ci\n1:name=systemd:/\n0::/ci", mounts),
            [
                build_hierarchy(
                    "cgroup cpu,cpuacct /sys/fs/cgroup/cpu,cpuacct",
                    "/sys/fs/cgroup/cpu,cpuacct/ci"
                ),
                build_hierarchy(
                    "cgroup none,name=systemd /sys/fs/cgroup/systemd",
                    "/sys/fs/cgroup/systemd"
                ),
                build_hierarchy("cgroup2 rw /sys/fs/cgroup/unified", "/sys/fs/cgroup/unified/ci"),
            ]
        );
    }

    #[test]
    fn pure_v2_hierarchy_uses_root_cgroup() {
        assert_eq!(
            parse_hierarchies(
                "0::/user.slice/session-1.scope",
                "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0"
            ),
            [build_hierarchy("cgroup2 rw /sys/fs/cgroup", "/sys/fs/cgroup")]
        );
    }
}
