//! Limits how often each key, and how many distinct keys, may occur in a time window.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;

/// The parameters of a [`RateLimiter`]. They are passed to each call, because every pod has a
/// limiter.
pub struct RateLimit {
    /// The length of a key's window, which starts when the key is first allowed.
    pub window: Duration,
    /// The maximum number of keys that have an open window.
    pub max_key_count: usize,
    pub max_count_per_key: u32,
}

/// The open windows, oldest first.
#[derive(Default)]
pub struct RateLimiter(VecDeque<Window>);

struct Window {
    start: Timestamp,
    key_hash: u64,
    count: u32,
}

impl RateLimiter {
    /// Counts one occurrence of `key`, and returns whether it is within `limit`.
    pub fn try_acquire(&mut self, limit: &RateLimit, key: impl Hash, now: Timestamp) -> bool {
        // A window also ends if the clock is set back to before its start.
        let has_ended =
            |window: &mut Window| !(window.start..window.start + limit.window).contains(&now);
        while self.0.pop_front_if(has_ended).is_some() {}

        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let key_hash = hasher.finish();
        if let Some(window) = self.0.iter_mut().find(|window| window.key_hash == key_hash) {
            window.count = window.count.saturating_add(1);
            return window.count <= limit.max_count_per_key;
        }
        let has_capacity = self.0.len() < limit.max_key_count;
        self.0.extend(has_capacity.then_some(Window { start: now, key_hash, count: 1 }));
        has_capacity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: RateLimit =
        RateLimit { window: Duration::from_mins(1), max_key_count: 2, max_count_per_key: 3 };

    fn count_allowed(limiter: &mut RateLimiter, key: &str, second: i64) -> usize {
        let now = Timestamp::from_second(second).unwrap();
        (0..10).filter(|_| limiter.try_acquire(&LIMIT, key, now)).count()
    }

    #[test]
    fn rejects_new_key_until_the_oldest_window_ends() {
        let mut limiter = RateLimiter::default();
        let attempts = [("a", 0), ("b", 30), ("c", 59), ("c", 60), ("b", 89), ("b", 90)];
        let allowed = attempts.map(|(key, second)| count_allowed(&mut limiter, key, second));
        assert_eq!(allowed, [3, 3, 0, 3, 0, 3]);
    }

    #[test]
    fn clock_that_is_set_back_does_not_extend_a_window() {
        let mut limiter = RateLimiter::default();
        assert_eq!(
            [3600, 3600, 0].map(|second| count_allowed(&mut limiter, "a", second)),
            [3, 0, 3]
        );
    }
}
