//! Replaces the previous agent's programs without a gap in enforcement.

use std::cell::LazyCell;
use std::path::Path;

use anyhow::{Result, ensure};

use super::checkpoint::{Checkpoint, CheckpointStore};
use super::inherited::InheritedContainers;
use super::{ContainerId, ContainerTarget, Engine, NO_ENTRY_LIMIT};
use crate::bpf::pins;
use crate::linux::cgroup::Cgroup;
use crate::rootfs::{ContainerRootfs, StartTimes};
use crate::state_dir::{MarkerDir, StateDir, WriteBackDir};

impl Engine {
    /// Resumes the containers that an earlier agent saved in `state_dir`, and pins this agent's
    /// programs in `pin_root`. The earlier programs stay attached for only the running containers
    /// that cannot be resumed. The caller must hold the node's lock.
    pub fn take_over(&mut self, state_dir: &Path, pin_root: &Path) -> Result<()> {
        let previous_pins = pins::open_previous_pins(pin_root)?;
        self.programs.ctime_records.copy_from_pins(pin_root);
        let state_dir =
            StateDir::new(state_dir).with_checksums(MarkerDir::new(pin_root, "containers"));
        self.checkpoints = CheckpointStore::Disk(WriteBackDir::new(state_dir.clone()));
        let mut failures = Vec::new();
        for id in state_dir.list_files().into_iter().map(ContainerId::from) {
            if let Err(error) = self.resume_container(&id, &state_dir) {
                failures.push((id, error));
            }
        }
        pins::pin_programs(pin_root, &mut self.programs)?;

        self.inherited = self.find_inherited(previous_pins, &failures);
        for (id, error) in failures {
            if self.is_inherited(&id) {
                tracing::warn!(container = &*id, "keeping the previous programs: {error:#}");
            } else {
                tracing::info!(container = &*id, "not resuming: {error:#}");
                self.checkpoints.remove(&id);
            }
        }
        self.release_inherited(|_| false);
        Ok(())
    }

    /// Queues the outstanding repeats and deletes their counters. Call this before exiting: the next
    /// agent cannot tell which violation a counter belongs to, so a repeat must be a new event.
    pub fn reset_counters(&mut self) {
        self.drain_ring_buffer();
        self.rule_sets.iter().for_each(|rule_set| self.collector.remove_counters(rule_set));
    }

    /// Returns whether an earlier agent's programs still check the container `id`. Tracking or
    /// untracking the container ends that.
    pub fn is_inherited(&self, id: &str) -> bool {
        self.inherited.contains(id)
    }

    /// Returns the start times with which an earlier agent's programs check `cgroup`.
    pub fn get_inherited_start_times(&self, cgroup: &Cgroup) -> Option<StartTimes> {
        self.inherited.get_start_times(cgroup)
    }

    /// Returns why the checkpoint of the container `id` is not on disk.
    pub fn get_save_error(&self, id: &str) -> Option<&str> {
        self.checkpoints.get_save_error(id)
    }

    /// Repeats the failed writes of checkpoints, and returns the error of one that fails again.
    pub fn retry_writes(&mut self) -> Option<&str> {
        self.checkpoints.retry_writes()
    }

    /// Stops earlier programs from checking each cgroup that `is_released` matches. Programs that
    /// then check no cgroup are unpinned, and their unread events are queued.
    pub(super) fn release_inherited(&mut self, is_released: impl Fn(&Cgroup) -> bool) {
        for previous_maps in self.inherited.release_cgroups(is_released) {
            let by_cgroup = self.containers.iter().filter_map(|(_, tracked)| {
                let ContainerTarget { cgroup, rootfs, .. } = &tracked.target;
                Some((cgroup.id, (self.rule_sets.get(tracked.rules)?, rootfs)))
            });
            self.collector.collect_unread_events(previous_maps, &by_cgroup.collect());
        }
    }

    /// `failures` has the containers whose checkpoints could not be resumed.
    fn find_inherited(
        &self,
        previous_pins: Vec<pins::PreviousPins>,
        failures: &[(ContainerId, anyhow::Error)],
    ) -> InheritedContainers {
        let cgroups = LazyCell::new(|| self.hierarchy.list_cgroups());
        let has_processes = |cgroup: &&Cgroup| !self.hierarchy.list_processes(cgroup).is_empty();
        let find_cgroup = |cgroup_id| {
            if self.containers.iter().any(|(_, tracked)| tracked.target.cgroup.id == cgroup_id) {
                return None;
            }
            cgroups.iter().find(|cgroup| cgroup.id == cgroup_id).filter(has_processes).cloned()
        };
        let list_failed_cgroups = || {
            let find_by_name = |id: &str| cgroups.iter().find(|cgroup| cgroup.has_name(id));
            let failed_cgroups = failures.iter().filter_map(|(id, _)| find_by_name(id));
            failed_cgroups.filter(has_processes).cloned().collect()
        };
        InheritedContainers::new(previous_pins, find_cgroup, list_failed_cgroups)
    }

    fn resume_container(&mut self, id: &ContainerId, state_dir: &StateDir) -> Result<()> {
        let checkpoint = self.checkpoints.load(id)?;
        ensure!(!state_dir.is_stale(id), "the checkpoint is older than the container's rules");
        let config = checkpoint.to_config();
        let Checkpoint { cgroup, origin, snapshot, .. } = checkpoint;
        ensure!(self.hierarchy.exists(&cgroup), "the container's cgroup no longer exists");
        let rootfs = ContainerRootfs::reopen(snapshot, &self.hierarchy.list_processes(&cgroup))?;
        self.track_container(id, ContainerTarget { cgroup, rootfs, origin }, config, NO_ENTRY_LIMIT)
    }
}
