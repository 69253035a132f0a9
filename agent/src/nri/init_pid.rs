//! Finds the PID of a container's init process, which CRI-O before 1.36 does not send.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::linux::cgroup::Hierarchy;
use crate::linux::process;

/// Returns the PID of the oldest process in the cgroup at an OCI spec's `cgroupsPath`, or 0.
pub fn find_init_pid(cgroups_path: &str) -> u32 {
    find_oldest_process(cgroups_path)
        .inspect_err(|error| {
            tracing::warn!("the runtime sent no PID, and the cgroup lookup failed: {error:#}")
        })
        .unwrap_or(0)
}

fn find_oldest_process(cgroups_path: &str) -> Result<u32> {
    let directory = parse_cgroups_path(cgroups_path).context("cgroupsPath is empty or invalid")?;
    let hierarchy = Hierarchy::from_pid(1)?;
    let pids = hierarchy.list_processes(&hierarchy.get_cgroup(directory)?).into_iter();
    let oldest = pids.filter_map(|pid| Some((process::get_start_time(pid).ok()?, pid))).min();
    Ok(oldest.with_context(|| format!("cgroup {cgroups_path} is empty"))?.1)
}

/// The systemd driver writes `SLICE:PREFIX:NAME`, and the slice `a-b.slice` is a child of
/// `a.slice`.
fn parse_cgroups_path(cgroups_path: &str) -> Option<PathBuf> {
    let [slice, prefix, name] = cgroups_path.split(':').collect::<Vec<_>>()[..] else {
        return Some(cgroups_path.trim_start_matches('/'))
            .filter(|path| !path.is_empty())
            .map(Into::into);
    };
    let slice = slice.strip_suffix(".slice")?;
    let ends = slice.match_indices('-').map(|(end, _)| end).chain([slice.len()]);
    let slices: PathBuf = ends.map(|end| format!("{}.slice", &slice[..end])).collect();
    Some(slices.join(format!("{prefix}-{name}.scope")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_cgroupfs_and_systemd_paths() {
        for (cgroups_path, expected) in [
            ("/kubepods/burstable/pod1-2/crio-c", Some("kubepods/burstable/pod1-2/crio-c")),
            ("system.slice:crio:c", Some("system.slice/crio-c.scope")),
            (
                "kubepods-burstable-pod1_2.slice:crio:c",
                Some(
                    "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice/crio-c.scope",
                ),
            ),
            // The root cgroup would match the node's init process.
            ("", None),
            ("/", None),
        ] {
            assert_eq!(
                parse_cgroups_path(cgroups_path),
                expected.map(PathBuf::from),
                "{cgroups_path}"
            );
        }
    }
}
