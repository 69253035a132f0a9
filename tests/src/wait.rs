//! Polling with a timeout.

use std::{thread, time::Duration};

use anyhow::Result;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// On a busy machine the emulated node takes minutes to start a few pods.
const GUEST_TIMEOUT: Duration = Duration::from_secs(400);

/// Polls `check` until it succeeds, and returns its value. On timeout, panics with `description`
/// and the last error.
#[track_caller]
pub fn wait_until<T>(description: &str, check: impl FnMut() -> Result<T>) -> T {
    // The test runner names each thread after its test.
    let is_guest = thread::current().name().is_some_and(|test| test.contains("guest_"));
    wait_until_with_timeout(
        if is_guest { GUEST_TIMEOUT } else { DEFAULT_TIMEOUT },
        description,
        check,
    )
}

/// Like [`wait_until`], with an explicit `timeout`.
#[track_caller]
pub fn wait_until_with_timeout<T>(
    timeout: Duration,
    description: &str,
    check: impl FnMut() -> Result<T>,
) -> T {
    match xtask::wait::wait_until(description, timeout.as_secs(), check) {
        Ok(value) => value,
        Err(error) => panic!("{error:#}"),
    }
}
