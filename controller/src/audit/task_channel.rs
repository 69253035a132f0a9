//! Connects the reconciler to one of its tasks: commands go to the task over `mpsc`, and its status
//! comes back over `watch`.
//!
//! Each status carries the number of commands that it reflects, so that the reconciler never takes
//! the status of an old spec for that of a new one.

use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    watch,
};

/// The reconciler's end of the channel.
pub struct TaskHandle<Command, Status> {
    /// Unbounded, because the reconciler sends only changes and must not wait for a busy task.
    commands: UnboundedSender<Command>,
    receiver: watch::Receiver<(u64, Status)>,
    sent_count: u64,
    applied_count: u64,
    /// The task's status at the last call of [`Self::refresh_status`].
    pub status: Status,
}

/// The task's end of the status channel.
#[derive(Clone)]
pub struct StatusPublisher<Status> {
    sender: watch::Sender<(u64, Status)>,
    applied_count: u64,
}

impl<Command, Status: Clone + Default> TaskHandle<Command, Status> {
    /// Returns the handle, and the task's ends of both channels.
    pub fn new() -> (Self, UnboundedReceiver<Command>, StatusPublisher<Status>) {
        let (commands, command_receiver) = unbounded_channel();
        let (sender, receiver) = watch::channel(Default::default());
        let status = Status::default();
        let handle = Self { commands, receiver, sent_count: 0, applied_count: 0, status };
        (handle, command_receiver, StatusPublisher { sender, applied_count: 0 })
    }

    /// Queues `command`. The task applies commands in order.
    pub fn send(&mut self, command: Command) {
        self.sent_count += 1;
        // A task runs for as long as its handle exists.
        let _ = self.commands.send(command);
    }

    /// Copies the latest published status to [`Self::status`].
    pub fn refresh_status(&mut self) {
        (self.applied_count, self.status) = self.receiver.borrow_and_update().clone();
    }

    /// Whether [`Self::status`] reflects every command that was sent.
    pub fn is_status_current(&self) -> bool {
        self.applied_count == self.sent_count
    }

    /// Waits until the task publishes a status that is newer than [`Self::status`].
    pub async fn wait_for_status_change(&mut self) {
        if self.receiver.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl<Status: PartialEq> StatusPublisher<Status> {
    /// Counts one more command as reflected in the statuses that are published from now on.
    pub fn acknowledge_command(&mut self) {
        self.applied_count += 1;
    }

    /// Publishes `status`. An unchanged status does not wake the reconciler.
    pub fn publish(&self, status: Status) {
        let new = (self.applied_count, status);
        self.sender.send_if_modified(|current| std::mem::replace(current, new) != *current);
    }

    /// Waits until the handle is dropped.
    pub async fn wait_until_closed(&self) {
        self.sender.closed().await;
    }
}
