//! The stored values of counters and gauges.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The value of one counter or gauge series. Clones share the value.
#[derive(Clone, Debug, Default)]
pub struct Series(Arc<AtomicU64>);

impl Series {
    /// Returns the current value.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Replaces the value. The value of a counter must not decrease.
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    /// Adds `count` to the value.
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Ordering::Relaxed);
    }

    /// Adds 1 to the value.
    pub fn inc(&self) {
        self.add(1);
    }
}

/// The series of one metric, keyed by the values of its `N` labels. Clones share the series.
#[derive(Clone, Debug, Default)]
pub struct Family<const N: usize>(Arc<Mutex<BTreeMap<[String; N], Series>>>);

impl<const N: usize> Family<N> {
    /// Returns the series for `values`, which is created with the value 0 if it does not exist.
    ///
    /// This takes a lock, so a hot path keeps the result instead of calling again.
    pub fn with_label_values(&self, values: &[&str; N]) -> Series {
        self.lock().entry(values.map(str::to_owned)).or_default().clone()
    }

    /// Stops exporting every series whose first label values equal `prefix`.
    pub fn remove_series(&self, prefix: &[&str]) {
        self.lock().retain(|values, _| !values.iter().take(prefix.len()).eq(prefix));
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, BTreeMap<[String; N], Series>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
