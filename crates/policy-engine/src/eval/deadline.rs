//! The time limit for evaluating one admission request.

use std::time::Duration;

/// The webhook's `timeoutSeconds`: the maximum time that the API server waits for a response.
pub const TIMEOUT_SECONDS: u8 = 10;

/// The time reserved for network latency, and for the API server rounding its timeout up.
const MARGIN: Duration = Duration::from_millis(1500);

/// Returns the evaluation timeout for a request whose webhook timeout is `seconds`.
pub fn get_evaluation_timeout(seconds: u8) -> Duration {
    let timeout = Duration::from_secs(seconds.min(TIMEOUT_SECONDS).into());
    timeout.saturating_sub(MARGIN).max(timeout / 2)
}
