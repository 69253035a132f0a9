//! Tracks RCU grace periods, after which no program run can still see data from before a change.

use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::thread::MembarrierCommand;

#[derive(Default)]
pub struct GracePeriods {
    /// The sequence number of the last grace period that was requested.
    requested_seq: u64,
    completed_seq: u64,
    running: Option<JoinHandle<()>>,
}

impl GracePeriods {
    /// Call after a change. Cleanup is safe once [`Self::poll_completed`] reaches the returned
    /// sequence number.
    pub fn request_grace_period(&mut self) -> u64 {
        self.requested_seq = self.completed_seq + 1 + u64::from(self.running.is_some());
        self.requested_seq
    }

    /// Starts the next requested grace period, and returns the sequence number of the last
    /// completed one.
    pub fn poll_completed(&mut self) -> u64 {
        if self.running.take_if(|thread| thread.is_finished()).is_some() {
            self.completed_seq += 1;
        }
        if self.running.is_none() && self.completed_seq < self.requested_seq {
            self.running = Some(thread::spawn(wait_for_grace_period));
        }
        self.completed_seq
    }

    /// Blocks until every requested grace period has completed.
    pub fn wait(&mut self) {
        wait_for_grace_period();
        self.running = None;
        self.completed_seq = self.completed_seq.max(self.requested_seq);
    }
}

/// Programs run under the RCU read lock, and a global membarrier waits for RCU. With one CPU or
/// `nohz_full` it does not, and the sleep must suffice: a program run takes microseconds.
fn wait_for_grace_period() {
    thread::sleep(Duration::from_millis(100));
    let _ = rustix::thread::membarrier(MembarrierCommand::Global);
}
