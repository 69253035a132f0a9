//! A one-way signal between tasks.

use std::sync::Arc;

use tokio::sync::SetOnce;

/// A flag that is set once and never cleared. Clones share the flag.
#[derive(Clone, Default)]
pub struct Latch(Arc<SetOnce<()>>);

impl Latch {
    /// Sets the flag and wakes all waiters. Later calls have no effect.
    pub fn set(&self) {
        let _ = self.0.set(());
    }

    /// Returns whether [`Self::set`] has been called.
    pub fn is_set(&self) -> bool {
        self.0.initialized()
    }

    /// Waits until the flag is set.
    pub async fn wait(&self) {
        self.0.wait().await;
    }
}
