//! Polling with a timeout.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

/// Calls `attempt` until it succeeds. After `timeout_seconds`, returns the last attempt's error,
/// with `description` naming the awaited condition.
pub fn wait_until<T>(
    description: &str,
    timeout_seconds: u64,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed().as_secs() >= timeout_seconds => {
                return Err(error.context(format!("waited {timeout_seconds} s for {description}")));
            }
            // The backoff leaves CPU time for the process being waited on.
            Err(_) => thread::sleep(
                (start.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(1)),
            ),
        }
    }
}
