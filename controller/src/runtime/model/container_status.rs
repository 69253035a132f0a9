//! The cached form of a container's entry in a pod's status, and the subset of that entry that is
//! parsed to build it.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    num::NonZeroU64,
};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde::Deserialize;

/// The hash of a container ID, which takes 8 bytes instead of a 64-character string.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContainerIdHash(NonZeroU64);

/// What kubelet reports about one container of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerStatusInfo {
    /// `None` unless the container is running.
    pub running_id: Option<ContainerIdHash>,
    /// The container that terminated most recently.
    pub terminated_id: Option<ContainerIdHash>,
    /// The last run, while the container is in a crash loop. Boxed, because few containers are.
    pub failed_run: Option<Box<FailedRun>>,
}

/// The start and end of a container's run, in whole seconds of the node's clock.
#[derive(Clone, Debug, PartialEq)]
pub struct FailedRun {
    pub started_at: Timestamp,
    pub finished_at: Timestamp,
}

/// What kubelet reports about the current instance of a container that has hooks.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerLifecycle {
    pub id: ContainerIdHash,
    pub phase: ContainerPhase,
}

/// The phases of a container that imply that a hook has run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContainerPhase {
    /// Kubelet reports this only after the postStart hook has ended.
    Running {
        started_at: Timestamp,
        /// Whether the startup probe, if any, has succeeded.
        is_started: bool,
        is_ready: bool,
    },
    /// The container ended after kubelet began to stop it, and so after its preStop hook.
    Stopped,
}

/// The parsed subset of a container's status.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ContainerStatus {
    pub name: String,
    #[serde(rename = "containerID")]
    container_id: String,
    ready: bool,
    restart_count: i32,
    started: Option<bool>,
    state: State,
    last_state: State,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct State {
    running: Option<Running>,
    waiting: Option<Waiting>,
    terminated: Option<Terminated>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Running {
    started_at: Option<Time>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Waiting {
    reason: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Terminated {
    #[serde(rename = "containerID")]
    container_id: String,
    exit_code: i32,
    started_at: Option<Time>,
    finished_at: Option<Time>,
}

impl ContainerIdHash {
    /// Hashes `id` without the `RUNTIME://` prefix, which kubelet adds and an agent does not.
    pub fn from_id(id: &str) -> Self {
        let id = id.split_once("://").map_or(id, |(_, id)| id);
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(id);
        Self(NonZeroU64::new(hash).unwrap_or(NonZeroU64::MIN))
    }
}

impl ContainerStatus {
    /// Returns when the container ended, if it has.
    pub fn get_finish_time(&self) -> Option<Timestamp> {
        Some(self.state.terminated.as_ref()?.finished_at.as_ref()?.0)
    }

    /// `stop_time` is when kubelet was asked to stop the container gracefully. Returns `None` for a
    /// container that is waiting, or that exited by itself.
    pub fn to_lifecycle(&self, stop_time: Option<Timestamp>) -> Option<ContainerLifecycle> {
        let phase = match &self.state.running {
            Some(running) => ContainerPhase::Running {
                started_at: running.started_at.as_ref()?.0,
                is_started: self.started == Some(true),
                is_ready: self.ready,
            },
            None if self.get_finish_time()? >= stop_time? => ContainerPhase::Stopped,
            None => return None,
        };
        Some(ContainerLifecycle { id: ContainerIdHash::from_id(&self.container_id), phase })
    }

    /// Converts the status. No container of a terminating pod counts as being in a crash loop.
    pub fn to_info(&self, is_pod_terminating: bool) -> ContainerStatusInfo {
        let terminated = self.state.terminated.as_ref().or(self.last_state.terminated.as_ref());
        let is_in_backoff =
            self.state.waiting.as_ref().is_some_and(|waiting| waiting.reason == "CrashLoopBackOff");
        let failed_run = terminated.filter(|run| {
            let has_failed_again = run.exit_code != 0 && self.restart_count > 0;
            !is_pod_terminating && !self.ready && (is_in_backoff || has_failed_again)
        });
        let to_timestamp = |time: &Option<Time>| time.as_ref().map(|time| time.0);
        ContainerStatusInfo {
            running_id: self
                .state
                .running
                .as_ref()
                .map(|_| ContainerIdHash::from_id(&self.container_id)),
            terminated_id: terminated.map(|run| ContainerIdHash::from_id(&run.container_id)),
            failed_run: failed_run.map(|run| {
                Box::new(FailedRun {
                    started_at: to_timestamp(&run.started_at).unwrap_or_default(),
                    finished_at: to_timestamp(&run.finished_at).unwrap_or_default(),
                })
            }),
        }
    }
}
