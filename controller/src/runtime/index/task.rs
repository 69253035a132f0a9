//! The API server operations that the index requests.

use std::{fmt, sync::Arc, time::Duration};

use crate::{
    k8s::work_queue::Job,
    runtime::model::{Key, Name, OwnerRef},
};

/// Identifies an object that may need a write. The writer reads the desired state from the index
/// when the task runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    PolicyStatus(Key),
    /// Updates a policy's last-applied annotation.
    LastApplied(Key),
    Tuning(Key),
    Proposal(Key),
    ImagePolicy(Name),
    Agents,
    /// Looks up an owner that no watch has reported.
    ResolveOwner(Arc<OwnerRef>),
}

impl Job for Task {
    fn debounce_delay(&self) -> Duration {
        match self {
            // A starting container causes a burst of reports.
            Self::Proposal(_) => Duration::from_millis(300),
            // Long enough for one write to include the agent's acknowledgement of the change.
            Self::PolicyStatus(_) => Duration::from_millis(10),
            _ => Duration::ZERO,
        }
    }

    fn min_run_interval(&self) -> Duration {
        match self {
            // The admission policy that blocks deletion reads this status, so the status must
            // reflect a removed label quickly.
            Self::PolicyStatus(_) => Duration::from_millis(250),
            _ => Duration::from_secs(1),
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PolicyStatus(key) => write!(formatter, "writing WorkloadPolicy {key}"),
            Self::LastApplied(key) => write!(formatter, "annotating WorkloadPolicy {key}"),
            Self::Tuning(key) => write!(formatter, "writing WorkloadPolicyTuning {key}"),
            Self::Proposal(key) => write!(formatter, "writing WorkloadPolicyProposal {key}"),
            Self::ImagePolicy(name) => write!(formatter, "writing ImagePolicy {name}"),
            Self::Agents => write!(formatter, "writing the list of agents"),
            Self::ResolveOwner(owner) => {
                write!(formatter, "reading the owner {:?} {:?}", owner.kind, owner.key.to_string())
            }
        }
    }
}
