//! Tracks which of an agent's reports are persisted and can therefore be acknowledged.

use std::collections::{BTreeMap, btree_map::Entry};

use crate::runtime::model::Name;

/// Tracks the reports of one agent process, which `session_id` identifies.
#[derive(Default)]
pub struct AckTracker {
    session_id: u64,
    last_sequence: u64,
    /// For each sequence number that is not fully persisted, the count of objects still to be
    /// written.
    pending_write_counts: BTreeMap<u64, usize>,
}

/// Identifies the report that contributed to a pending write.
#[derive(Clone, Debug, PartialEq)]
pub struct ReportId {
    pub node: Name,
    session_id: u64,
    sequence: u64,
}

impl AckTracker {
    /// Discards all state if `session_id` belongs to a new agent process.
    pub fn start_session(&mut self, session_id: u64) {
        if self.session_id != session_id {
            *self = Self { session_id, ..Self::default() };
        }
    }

    /// Registers a report. Returns `None` if an earlier stream has already delivered `sequence`.
    pub fn register_report(&mut self, node: &Name, sequence: u64) -> Option<ReportId> {
        (sequence > self.last_sequence).then(|| {
            self.last_sequence = sequence;
            ReportId { node: node.clone(), session_id: self.session_id, sequence }
        })
    }

    /// Defers the report's acknowledgement until a matching call of [`Self::complete_write`].
    pub fn start_write(&mut self, report_id: &ReportId) {
        *self.pending_write_counts.entry(report_id.sequence).or_default() += 1;
    }

    /// Returns the highest sequence number up to which no report has a pending write.
    pub fn get_acknowledgeable_sequence(&self) -> u64 {
        self.pending_write_counts.keys().next().map_or(self.last_sequence, |first| first - 1)
    }

    /// Reverses one call of [`Self::start_write`]. Ignores a report of an earlier session.
    pub fn complete_write(&mut self, report_id: &ReportId) {
        if report_id.session_id == self.session_id
            && let Entry::Occupied(mut count) = self.pending_write_counts.entry(report_id.sequence)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
