//! Exponential backoff for retry loops.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// An endless sequence of delays that doubles from an initial delay up to a maximum.
#[derive(Debug)]
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    /// Creates the sequence `initial`, `2 * initial`, `4 * initial`, … with `max` as its limit.
    pub fn new(initial: Duration, max: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(initial).with_max_delay(max);
        Self::from_builder(builder.without_max_times())
    }

    /// Multiplies each delay by a random factor from 1 to 2, so that clients that failed at the
    /// same time do not retry at the same time. A delay can then reach twice the maximum.
    pub fn with_jitter(self) -> Self {
        Self::from_builder(self.builder.with_jitter())
    }

    fn from_builder(builder: ExponentialBuilder) -> Self {
        Self { builder, delays: builder.build() }
    }

    /// Returns the delay before the next attempt, and advances the sequence.
    pub fn next_delay(&mut self) -> Duration {
        self.delays.next().expect("the sequence has no limit on attempts")
    }

    /// Restarts the sequence at the initial delay.
    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_milliseconds(backoff: &mut Backoff, count: usize) -> Vec<u128> {
        (0..count).map(|_| (backoff.next_delay().as_micros() + 500) / 1000).collect()
    }

    #[test]
    fn doubles_up_to_maximum_and_restarts_after_reset() {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(500));
        assert_eq!(take_milliseconds(&mut backoff, 6), [100, 200, 400, 500, 500, 500]);
        backoff.reset();
        assert_eq!(take_milliseconds(&mut backoff, 2), [100, 200]);
    }

    #[test]
    fn jitter_varies_delay_below_twice_the_maximum() {
        let second = Duration::from_secs(1);
        let delays = take_milliseconds(&mut Backoff::new(second, second).with_jitter(), 100);
        assert!(delays.iter().all(|delay| (1000..=2000).contains(delay)), "{delays:?}");
        assert!(delays.iter().any(|delay| *delay != delays[0]), "{delays:?}");
    }
}
