//! The namespaces and cgroups that isolate a test cluster from the machine.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fs_err as fs;

use super::cgroups;
use crate::process::{RunCommand, cmd, find_executable};
use crate::{files, install, vm, wait};

const NAMESPACES: [&str; 6] = ["--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup"];

/// Directories that the test cluster mounts over.
const MASKED_MOUNTS: [&str; 4] = ["/opt", "/run", "/var/lib", "/var/log"];

/// Joins the cgroups listed in the file `$0`, then execs the command in `$@`.
const JOIN_CGROUPS: &str =
    r#"while read -r dir; do echo $$ >"$dir/cgroup.procs" || exit; done <"$0"; exec "$@""#;

/// Returns the reason why this machine cannot run containers, or `None` if it can.
pub fn find_unmet_prerequisite() -> Option<String> {
    if let Some(reason) = vm::find_unmet_prerequisite() {
        return Some(reason);
    }
    let tools = ["nsenter", "setpriv", "start-stop-daemon", "unshare"];
    if cmd!("unshare", "--fork").args(NAMESPACES).arg("true").run_silently().is_err() {
        Some("creating namespaces requires root with CAP_SYS_ADMIN".to_owned())
    } else if let Some(missing) = tools.iter().find(|tool| find_executable(tool).is_none()) {
        Some(format!("{missing} is not on PATH"))
    } else if !cgroups::list_hierarchies()
        .is_ok_and(|hierarchies| hierarchies.iter().any(|hierarchy| hierarchy.is_unified()))
    {
        Some("no writable cgroup2 hierarchy is mounted".to_owned())
    } else if !Path::new("/sys/kernel/btf/vmlinux").exists() {
        Some("the kernel has no BTF".to_owned())
    } else {
        None
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// Runs until `cargo xtask cluster down`.
    Persistent,
    /// Stops when this process exits.
    Temporary,
}

/// A cluster's init process and cgroups, which files in the cluster's directory record.
pub struct Sandbox {
    dir: PathBuf,
}

impl Sandbox {
    pub fn new(cluster_directory: &Path) -> Self {
        Self { dir: cluster_directory.to_owned() }
    }

    /// Must be called on the main thread: a temporary cluster is killed when the calling thread
    /// exits.
    pub fn start(&self, lifetime: Lifetime) -> Result<()> {
        for dir in [&self.dir, &install::ensure_cache_directory()?] {
            ensure!(
                !MASKED_MOUNTS.iter().any(|mount_point| dir.starts_with(mount_point)),
                "the test cluster mounts over {MASKED_MOUNTS:?}, which hides {}; set \
                 PALISADE_CLUSTER and PALISADE_CACHE to other directories",
                dir.display()
            );
        }
        let name = format!("palisade-lab-{}", install::compute_fingerprint(&self.dir));
        let (mut mounts, mut paths) = (String::new(), String::new());
        for hierarchy in cgroups::list_hierarchies()? {
            mounts += &format!("{}\n", hierarchy.mount);
            paths += &format!("{}\n", hierarchy.child_path(&name).display());
        }
        files::write(&self.dir.join("hierarchies"), mounts)?;
        files::write(&self.dir.join("cgroups"), paths)?;
        self.read_cgroup_paths().iter().try_for_each(|cgroup| cgroups::create(cgroup))?;

        let (init, log) = (self.dir.join("init"), self.dir.join("init.log"));
        files::write_script(&init, include_str!("../../scripts/lab-init"))?;
        let mut command = cmd!("sh", "-c", JOIN_CGROUPS, self.dir.join("cgroups"));
        if lifetime == Lifetime::Temporary {
            command.args(["setpriv", "--pdeathsig", "KILL"]);
        }
        command
            .args(["unshare", "--fork", "--kill-child"])
            .args(NAMESPACES)
            .args([&init, &self.dir]);
        let output = fs::File::create(&log)?.into_file();
        command.process_group(0).stdout(output.try_clone()?).stderr(output).spawn()?;

        wait::wait_until("the test cluster's namespaces", 30, || {
            ensure!(self.is_running(), "{}", fs::read_to_string(&log)?);
            Ok(())
        })?;
        self.read_cgroup_paths().iter().try_for_each(|cgroup| cgroups::delegate_controllers(cgroup))
    }

    /// Kills the cluster's processes and removes its cgroups, which releases its mounts and BPF
    /// pins.
    pub fn stop(&self) -> Result<()> {
        if let Some(pid) = self.read_init_pid() {
            cmd!("sh", "-c", r#"kill -KILL "$0""#, pid).run_silently()?;
        }
        self.read_cgroup_paths().iter().try_for_each(|cgroup| cgroups::remove(cgroup))
    }

    pub fn is_running(&self) -> bool {
        self.read_init_pid().is_some()
    }

    /// Returns the recorded PID only if it is in the cluster's cgroup, because PIDs are reused.
    fn read_init_pid(&self) -> Option<String> {
        let pid = fs::read_to_string(self.dir.join("init.pid")).ok()?.trim().to_owned();
        cgroups::contains_process(self.read_cgroup_paths().first()?, &pid).then_some(pid)
    }

    fn read_cgroup_paths(&self) -> Vec<PathBuf> {
        let listing = fs::read_to_string(self.dir.join("cgroups")).unwrap_or_default();
        listing.lines().map(PathBuf::from).collect()
    }
}
