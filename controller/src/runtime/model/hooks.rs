//! The cached form of exec probes and lifecycle hooks.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::core::ObjectMeta;
use palisade_api::{Handler, Hook};

/// An exec probe or a lifecycle hook, with its schedule.
#[derive(Clone, Debug, PartialEq)]
pub struct HookInfo {
    pub hook: Hook,
    pub initial_delay: SignedDuration,
    /// The time within which an active probe both starts and ends a run.
    pub cycle_duration: SignedDuration,
}

impl HookInfo {
    /// Copies the schedule from `handler`.
    pub fn new(hook: Hook, handler: &Handler) -> Self {
        let to_duration = |seconds: i32| SignedDuration::from_secs(seconds.into());
        Self {
            hook,
            initial_delay: to_duration(handler.initial_delay_seconds),
            cycle_duration: to_duration(handler.period_seconds)
                + to_duration(handler.timeout_seconds),
        }
    }
}

/// Returns when the deletion of a pod was requested, if it has a grace period for preStop hooks.
pub fn get_graceful_deletion_time(metadata: &ObjectMeta) -> Option<Timestamp> {
    let grace_seconds = metadata.deletion_grace_period_seconds.filter(|seconds| *seconds > 0)?;
    let deadline = metadata.deletion_timestamp.as_ref()?.0;
    deadline.checked_sub(SignedDuration::from_secs(grace_seconds)).ok()
}
