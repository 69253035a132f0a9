//! Retries failed writes of state files, and reports how storage faults affect each container.

use super::{ContainerReconciler, Enforcer};
use crate::engine::EnforcementConfig;

const INHERITED_MESSAGE: &str = "the container's saved state is missing, stale or corrupt; the \
    previous agent's programs apply its last rules until this agent has replaced them";

impl<E: Enforcer> ContainerReconciler<E> {
    /// Repeats the failed writes, and reports each container whose storage fault has changed.
    pub(super) fn retry_writes(&mut self) {
        let (pods, queue) = (&mut self.container_store.files, &mut self.report_queue_store.files);
        pods.retry_writes();
        queue.retry_writes();
        let error = self.engine.retry_writes().or(pods.get_any_error()).or(queue.get_any_error());
        self.telemetry.status.runtime_state_save.set_error(error);
        for id in self.container_store.list_ids() {
            let fault = self.get_storage_fault(&id);
            let stored = self.container_store.get(&id);
            if stored.is_some_and(|(_, record)| record.reported_fault != fault) {
                self.report_state(&id, true);
            }
        }
    }

    /// Describes the storage fault that affects the container `id`, for its policy's status.
    pub(super) fn get_storage_fault(&self, id: &str) -> Option<String> {
        let Some(EnforcementConfig::Enforce { .. }) = self.engine.get_config(id) else {
            return self.engine.is_inherited(id).then(|| INHERITED_MESSAGE.into());
        };
        let error = self.engine.get_save_error(id).map(str::to_owned);
        let error = error.or_else(|| self.telemetry.status.policy_map_save.get_error())?;
        Some(format!("the rules are enforced, but the node's agent cannot save them: {error}"))
    }
}
