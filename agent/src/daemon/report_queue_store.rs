//! Stores the report queue for the next agent, so that no report is lost or numbered twice.

use std::path::Path;

use prost::Message;

use super::paths::{self, PINS_DIR, RUNTIME_DIR};
use super::report_queue::{ReportQueue, SavedQueue};
use crate::state_dir::{MarkerDir, StateDir, WriteBackDir};

const FILE_NAME: &str = "outbox";

/// More sequence numbers than an agent can have used since its last successful write.
const UNKNOWN_SEQUENCE_GAP: u64 = 1 << 32;

/// The queue's file, and a marker with its session ID and next sequence number. The marker is
/// current even if the file is not.
pub struct ReportQueueStore {
    /// The directory of the queue's file.
    pub files: WriteBackDir,
    markers: MarkerDir,
}

impl ReportQueueStore {
    /// Loads the reports that the previous agent left below `root`. If the file is missing or
    /// corrupt, the queue is empty and has a new session ID.
    pub fn load(root: &Path) -> (Self, ReportQueue) {
        let state_dir = StateDir::new(&paths::resolve(root, RUNTIME_DIR));
        let markers = MarkerDir::new(&paths::resolve(root, PINS_DIR), "sequence");
        let Some(mut queue) = read_queue(&state_dir) else {
            let queue = ReportQueue::new(crate::rootfs::get_file_time());
            return (Self { files: WriteBackDir::new(state_dir), markers }, queue);
        };
        let session_prefix = format!("{}-", queue.session_id);
        let marker = markers.get(FILE_NAME);
        match marker.and_then(|marker| marker.strip_prefix(&session_prefix)?.parse().ok()) {
            Some(next_sequence) if next_sequence > queue.next_sequence => {
                // The previous agent sent the pending reports after its last successful write.
                queue.clear_pending();
                queue.next_sequence = next_sequence;
            }
            Some(_) => {}
            // Release 0.1.0 sets no marker.
            None => queue.next_sequence = queue.next_sequence.saturating_add(UNKNOWN_SEQUENCE_GAP),
        }
        (Self { files: WriteBackDir::new(state_dir), markers }, queue)
    }

    /// Saves `queue` if it has changed. Call this before sending its new reports.
    pub fn save(&mut self, queue: &mut ReportQueue) {
        if std::mem::take(&mut queue.changed) {
            self.files.write(FILE_NAME, queue.to_saved().encode_to_vec());
            // A failure removes the marker, and the next agent then skips `UNKNOWN_SEQUENCE_GAP`.
            let marker = format!("{}-{}", queue.session_id, queue.next_sequence);
            let _ = self.markers.set(FILE_NAME, &marker);
        }
    }
}

fn read_queue(state_dir: &StateDir) -> Option<ReportQueue> {
    Some(SavedQueue::decode(state_dir.read(FILE_NAME).ok()?.as_slice()).ok()?.into())
}

#[cfg(test)]
mod tests {
    use palisade_api::proto;

    use super::*;
    use crate::golden;

    #[test]
    fn loads_golden_report_queue() {
        let state_dir = StateDir::new(&golden::get_path(RUNTIME_DIR));
        let mut report_queue = read_queue(&state_dir).unwrap();
        let stored = state_dir.read(FILE_NAME).unwrap();
        assert_eq!(report_queue.to_saved().encode_to_vec(), stored);

        let reports: Vec<_> = report_queue.unacknowledged().cloned().collect();
        assert_eq!(reports.len(), 8);
        let learned = reports[0].learned.iter().map(|learned| (&*learned.path, learned.mutable));
        assert_eq!(
            learned.collect::<Vec<_>>(),
            [("/usr/bin/bash", false), ("/usr/bin/cp", false), ("/tmp/second", true)]
        );
        let blocked = &reports[1].violations[0];
        assert_eq!((&*blocked.pod_uid, &*blocked.container), (golden::WEB_POD_UID, "exporter"));
        assert_eq!((&*blocked.executable, &*blocked.reason), ("/usr/bin/whoami", "applet"));
        assert_eq!((blocked.mode(), blocked.count), (proto::Mode::Protect, 1));
        assert_eq!(blocked.policy.as_ref().unwrap().name, "web");

        // The reports that were never sent take the next sequence number.
        report_queue.acknowledge(reports[7].sequence);
        let pending = report_queue.next_batch().unwrap();
        assert_eq!(pending.sequence, reports[7].sequence + 1);
        assert_eq!(pending.learned[0].path, "/usr/bin/uname");
        let monitored = &pending.violations[0];
        assert_eq!((&*monitored.executable, monitored.mutable), ("/tmp/built", true));
        assert_eq!(monitored.mode(), proto::Mode::Monitor);
    }

    #[test]
    fn skips_sequence_numbers_that_previous_release_may_have_used() {
        let saved = read_queue(&StateDir::new(&golden::get_path(RUNTIME_DIR))).unwrap();
        let (_, loaded) = ReportQueueStore::load(&golden::get_path("/"));
        assert_eq!(loaded.session_id, saved.session_id);
        assert_eq!(loaded.next_sequence, saved.next_sequence + UNKNOWN_SEQUENCE_GAP);
        assert!(loaded.unacknowledged().eq(saved.unacknowledged()));
    }
}
