//! The state that an agent has reported for one container of a pod.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use palisade_api::proto;

use super::{MAX_STATUS_LIST_LEN, hook_progress::HookProgress};
use crate::runtime::{
    model::{ContainerIdHash, FailedRun, Name},
    violations::truncate_text,
};

/// How long before a container's exit a blocked exec still counts as its cause. The window covers
/// the default termination grace period after a failed liveness probe.
const FAILURE_CAUSE_WINDOW: SignedDuration = SignedDuration::from_secs(60);

/// The latest reported state of the container `name`, across its restarts.
#[derive(Default)]
pub struct ContainerRecord {
    pub name: Name,
    id: Option<ContainerIdHash>,
    /// The container that `id` replaced.
    previous_id: Option<ContainerIdHash>,
    pub running: bool,
    /// Whether the container `id` exited so recently that the pod's status may lag behind.
    is_in_exit_grace: bool,
    /// The policy that was in effect when the other fields were reported.
    pub policy: String,
    pub watched_from_start: bool,
    pub missing_entries: Vec<String>,
    pub error_message: String,
    /// Whether this leader has received a learned program for the container.
    pub has_learned: bool,
    /// Whether the start of the container `id` is included in the proposal's start count.
    pub is_counted: bool,
    /// Set once the container has hooks to track, or a blocked exec.
    pub hook_progress: Option<Box<HookProgress>>,
    /// The executable and the time of the last blocked exec.
    last_blocked: Option<Box<(String, Timestamp)>>,
}

impl ContainerRecord {
    /// Creates the record of a container for which no state has been reported.
    pub fn new(name: Name) -> Self {
        Self { name, ..Self::default() }
    }

    /// The container that the other fields describe.
    pub fn id(&self) -> Option<ContainerIdHash> {
        self.id
    }

    /// Stores `state` and returns true, unless `state` describes an ended container whose
    /// replacement is running. `terminated_id` is the last terminated container in the pod's status.
    pub fn set_state(
        &mut self,
        state: &proto::ContainerState,
        terminated_id: Option<ContainerIdHash>,
    ) -> bool {
        let id = Some(ContainerIdHash::from_id(&state.id));
        if id != self.id {
            let has_ended = !state.running || id == self.previous_id || id == terminated_id;
            if has_ended && self.running && self.id != terminated_id {
                return false;
            }
            (self.previous_id, self.id, self.is_counted) = (self.id, id, false);
        }
        (self.running, self.is_in_exit_grace) = (state.running, false);
        self.policy = truncate_text(&state.policy);
        self.watched_from_start = state.watched_from_start;
        self.error_message = truncate_text(&state.error_message);
        let missing_entries = state.missing_entries.iter().take(MAX_STATUS_LIST_LEN);
        self.missing_entries = missing_entries.map(|entry| truncate_text(entry)).collect();
        true
    }

    /// Starts or ends the grace period after the exit of the container `id`. Does nothing if the
    /// record describes another container.
    pub fn set_exit_grace(&mut self, id: ContainerIdHash, is_active: bool) {
        if self.id == Some(id) {
            self.is_in_exit_grace = is_active;
        }
    }

    /// Whether the agent enforces `policy` in the container `running_id`, which the pod's status
    /// shows as running. That status may lag behind an exit or a restart.
    pub fn confirms_enforcement(&self, running_id: ContainerIdHash, policy: &str) -> bool {
        [self.id, self.previous_id].contains(&Some(running_id))
            && (self.is_in_exit_grace || self.running && self.policy == policy)
    }

    /// Records `violation` and returns true if it is a blocked exec of a known executable.
    pub fn record_blocked_exec(&mut self, violation: &proto::Violation) -> bool {
        let is_blocked =
            violation.mode() == proto::Mode::Protect && !violation.executable.is_empty();
        if is_blocked {
            let time = Timestamp::from_millisecond(violation.unix_millis).unwrap_or_default();
            self.last_blocked = Some(Box::new((truncate_text(&violation.executable), time)));
        }
        is_blocked
    }

    /// Returns the last blocked executable, unless it was blocked before `run` or long before the
    /// end of `run`. All of these times come from the node's clock.
    pub fn find_failure_cause(&self, run: &FailedRun) -> Option<&str> {
        let (executable, time) = self.last_blocked.as_deref()?;
        let is_cause = *time >= run.started_at
            && run.finished_at.duration_since(*time) <= FAILURE_CAUSE_WINDOW;
        is_cause.then_some(executable)
    }

    /// Whether this leader has received a blocked exec for the container.
    pub fn has_blocked_exec(&self) -> bool {
        self.last_blocked.is_some()
    }
}
