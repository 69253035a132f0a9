//! The reconciler's state for one container, and its stored form.

use serde::{Deserialize, Serialize};

/// The state of one container: two independent state machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredFlags", into = "StoredFlags")]
pub struct ContainerState {
    pub coverage: Coverage,
    pub reporting: Reporting,
}

/// Which of the container's execs were learned or checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    /// Every exec so far was learned, or was checked against the current policy.
    FromStart,
    /// Some execs were neither learned nor checked against the current policy.
    #[default]
    Partial,
    /// The container has a policy, but started while no agent could apply it.
    UnguardedStart,
    /// The container was found running, and whether it has a policy is not known yet.
    Undecided,
}

/// Whether the container's execs are reported for a proposal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reporting {
    /// No exec is reported.
    #[default]
    Off,
    /// On, but the programs of the container's probes and hooks have not been reported yet.
    HooksPending,
    /// Execs are reported, and the programs of probes and hooks have been.
    On,
}

/// The fields in a pod's state file, which other agent versions read and write too.
#[derive(Serialize, Deserialize)]
struct StoredFlags {
    watched_from_start: bool,
    reporting: bool,
    hooks_learned: bool,
    unguarded_start: bool,
    found_undecided: bool,
}

impl From<StoredFlags> for ContainerState {
    fn from(flags: StoredFlags) -> Self {
        let coverage = match flags {
            StoredFlags { found_undecided: true, .. } => Coverage::Undecided,
            StoredFlags { unguarded_start: true, .. } => Coverage::UnguardedStart,
            StoredFlags { watched_from_start: true, .. } => Coverage::FromStart,
            _ => Coverage::Partial,
        };
        let reporting = match (flags.reporting, flags.hooks_learned) {
            (false, _) => Reporting::Off,
            (true, false) => Reporting::HooksPending,
            (true, true) => Reporting::On,
        };
        Self { coverage, reporting }
    }
}

impl From<ContainerState> for StoredFlags {
    fn from(ContainerState { coverage, reporting }: ContainerState) -> Self {
        Self {
            watched_from_start: coverage == Coverage::FromStart,
            reporting: reporting != Reporting::Off,
            hooks_learned: reporting == Reporting::On,
            unguarded_start: coverage == Coverage::UnguardedStart,
            found_undecided: coverage == Coverage::Undecided,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Coverage::{FromStart, Partial, Undecided, UnguardedStart};
    use super::*;

    #[test]
    fn every_state_round_trips_through_stored_flags() {
        for coverage in [FromStart, Partial, UnguardedStart, Undecided] {
            for reporting in [Reporting::Off, Reporting::HooksPending, Reporting::On] {
                let state = ContainerState { coverage, reporting };
                assert_eq!(ContainerState::from(StoredFlags::from(state)), state);
            }
        }
    }
}
