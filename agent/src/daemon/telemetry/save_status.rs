//! Whether the agent can save one kind of state file.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use palisade_telemetry::metrics::Series;

/// The result of the last save. Clones share it.
#[derive(Clone, Default)]
pub struct SaveStatus {
    /// 1 while there is an error.
    gauge: Series,
    error_message: Arc<Mutex<Option<String>>>,
}

impl SaveStatus {
    pub fn new(gauge: Series) -> Self {
        Self { gauge, error_message: Arc::default() }
    }

    /// Stores the last save's error, or `None` after a success. Logs only the first of consecutive
    /// errors.
    pub fn set_error(&self, error_message: Option<&str>) {
        self.gauge.set(error_message.is_some().into());
        let previous = std::mem::replace(&mut *self.lock(), error_message.map(str::to_owned));
        if let (None, Some(error_message)) = (previous, error_message) {
            tracing::warn!("enforcement continues, and the write will be retried: {error_message}");
        }
    }

    /// Returns the last save's error.
    pub fn get_error(&self) -> Option<String> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Option<String>> {
        self.error_message.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
