//! Adds the results of background directory scans to the containers' rule sets.

use palisade_ebpf::MAX_ENTRIES;

use super::{EnforcementConfig, Engine};

/// Scan results may fill the kernel's table only up to this size, which leaves the rest to policies.
const MAX_TABLE_USAGE: usize = MAX_ENTRIES as usize / 2;

impl Engine {
    /// Returns whether the rules of the container `id` still lack the result of a directory scan.
    pub fn is_scanning(&self, id: &str) -> bool {
        self.containers.get(id).is_some_and(|tracked| tracked.target.rootfs.is_scanning())
    }

    /// Rebuilds the rule set of one container whose scan has finished. One per tick bounds the delay
    /// of container starts.
    pub(super) fn apply_directory_scan(&mut self) {
        let finished = self.containers.iter().find_map(|(id, tracked)| {
            let config = self.get_config(id)?;
            (*config != EnforcementConfig::Learn && tracked.target.rootfs.has_scan_result())
                .then(|| (id.clone(), config.clone()))
        });
        let Some((id, config)) = finished else { return };
        let entry_limit = self.get_container_entry_count(&id)
            + MAX_TABLE_USAGE.saturating_sub(self.entry_count());
        if let Err(error) = self.set_policy(&id, config, entry_limit) {
            tracing::warn!(
                container = &*id,
                "cannot record all directories below a prefix: {error:#}"
            );
        }
    }
}
