//! Passes pending data to the writers, and acknowledges reports when their writes finish.

use palisade_api::Violations;

use super::{Index, PendingWrite, WriteOutcome, pending_writes::Merge};
use crate::runtime::{
    learning::Observations,
    model::{Key, OwnerRef},
    violations,
};

impl Merge for Violations {
    fn merge(&mut self, newer: Self) {
        violations::merge(self, &newer);
    }
}

impl Merge for Observations {
    fn merge(&mut self, newer: Self) {
        self.extend(newer);
    }
}

impl Index {
    /// The caller must pass the result to [`Index::finish_violations`].
    pub fn take_violations(&mut self, key: &Key) -> PendingWrite<Violations> {
        self.pending_violations.take(key)
    }

    /// Records the `outcome` of writing the tuning `key`.
    pub fn finish_violations(
        &mut self,
        key: Key,
        pending: PendingWrite<Violations>,
        outcome: WriteOutcome,
    ) {
        self.pending_violations.finish(key, pending, outcome, &mut self.nodes);
    }

    /// The caller must pass the result to [`Index::finish_observations`].
    pub fn take_observations(&mut self, key: &Key) -> PendingWrite<Observations> {
        let mut pending = self.pending_observations.take(key);
        let is_deleted = |workload: &OwnerRef| !self.owners.workload_exists(workload);
        if !self.pods.by_proposal().contains(key)
            && pending.data.workload.as_deref().is_some_and(is_deleted)
        {
            pending.data = Observations::default();
        }
        pending
    }

    /// Records the `outcome` of writing the proposal `key`.
    pub fn finish_observations(
        &mut self,
        key: Key,
        pending: PendingWrite<Observations>,
        outcome: WriteOutcome,
    ) {
        self.pending_observations.finish(key, pending, outcome, &mut self.nodes);
    }
}
