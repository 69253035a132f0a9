//! The handle through which the leader's concurrent tasks access the [`Index`].

use std::sync::{Arc, Mutex};

use k8s_openapi::jiff::Timestamp;
use tokio::sync::mpsc::UnboundedSender;

use super::index::{Index, Task};
use crate::k8s::events::EventSender;

/// A shared [`Index`], with the queues that receive its tasks and Events.
#[derive(Clone)]
pub struct SharedIndex {
    index: Arc<Mutex<Index>>,
    tasks: UnboundedSender<Task>,
    events: EventSender,
}

impl SharedIndex {
    /// Wraps `index`, whose output goes to `tasks` and `events`.
    pub fn new(index: Index, tasks: UnboundedSender<Task>, events: EventSender) -> Self {
        Self { index: Arc::new(Mutex::new(index)), tasks, events }
    }

    /// Locks the index, advances its clock, runs `operation`, and enqueues the resulting tasks and
    /// Events.
    pub fn with_lock<T>(&self, operation: impl FnOnce(&mut Index) -> T) -> T {
        let mut index = self.index.lock().expect("a panic in the index ends the process");
        index.advance_clock(Timestamp::now());
        let result = operation(&mut index);
        let (tasks, events) = index.take_output();
        // The task queue closes only when the leadership term has ended.
        let _ = tasks.into_iter().try_for_each(|task| self.tasks.send(task));
        events.into_iter().for_each(|event| self.events.send(event));
        result
    }
}
