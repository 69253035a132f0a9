//! Accumulates reported violations and observations until a writer persists them.

use std::collections::HashMap;

use super::{ack_tracker::ReportId, node_sessions::NodeSessions};
use crate::runtime::model::Key;

/// Reported data to which a later report can be added.
pub trait Merge: Default {
    /// Adds `newer`, which was reported after `self`.
    fn merge(&mut self, newer: Self);
}

/// The reported data for one object that is not yet written.
#[derive(Debug, Default)]
pub struct PendingWrite<T> {
    pub data: T,
    report_ids: Vec<ReportId>,
}

/// The result of an attempt to persist a [`PendingWrite`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteOutcome {
    /// The data is persisted, or its object no longer exists.
    Completed,
    /// The write failed, and a retry may succeed.
    TransientFailure,
    /// The write fails repeatedly. The data is kept for retries, but its reports are acknowledged.
    /// Otherwise one object would fill the agents' buffers and block the reports for all other
    /// objects.
    PersistentFailure,
}

/// The pending writes of one kind, keyed by the object to write.
#[derive(Default)]
pub struct PendingWrites<T>(HashMap<Key, PendingWrite<T>>);

impl<T: Merge> PendingWrites<T> {
    /// Adds `data` to the write of `key`, and defers the acknowledgement of `report_id` until that
    /// write finishes.
    pub fn add(&mut self, key: Key, data: T, report_id: &ReportId, nodes: &mut NodeSessions) {
        let pending = self.0.entry(key).or_default();
        pending.data.merge(data);
        if pending.report_ids.last() != Some(report_id)
            && let Some(node) = nodes.get_mut(&report_id.node)
        {
            pending.report_ids.push(report_id.clone());
            node.acks.start_write(report_id);
        }
    }

    /// Adds `data` that belongs to no report to the write of `key`.
    pub fn add_unreported(&mut self, key: Key, data: T) {
        self.0.entry(key).or_default().data.merge(data);
    }

    /// Removes the write of `key`. The caller must pass the result to [`Self::finish`].
    pub fn take(&mut self, key: &Key) -> PendingWrite<T> {
        self.0.remove(key).unwrap_or_default()
    }

    /// Acknowledges the reports in `pending` unless the failure is transient. Reinserts a failed
    /// write, merged with any data reported since it was taken.
    pub fn finish(
        &mut self,
        key: Key,
        mut pending: PendingWrite<T>,
        outcome: WriteOutcome,
        nodes: &mut NodeSessions,
    ) {
        if outcome != WriteOutcome::TransientFailure {
            for report_id in pending.report_ids.drain(..) {
                if let Some(node) = nodes.get_mut(&report_id.node) {
                    node.acks.complete_write(&report_id);
                    node.notify_session();
                }
            }
        }
        if outcome != WriteOutcome::Completed {
            if let Some(newer) = self.0.remove(&key) {
                pending.data.merge(newer.data);
                pending.report_ids.extend(newer.report_ids);
            }
            self.0.insert(key, pending);
        }
    }
}
