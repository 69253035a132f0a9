//! Suppresses repeated log messages in retry loops.

/// Remembers the last message of a loop, so that the loop logs only when its message changes.
#[derive(Debug, Default)]
pub struct RepeatFilter(Option<String>);

impl RepeatFilter {
    /// Stores `message`, and returns whether it differs from the previous message.
    pub fn should_log(&mut self, message: &str) -> bool {
        self.0.replace(message.to_owned()).as_deref() != Some(message)
    }

    /// Clears the stored message after a success. Returns whether a message was stored.
    pub fn reset(&mut self) -> bool {
        self.0.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suppresses_repeats_until_message_changes_or_filter_is_reset() {
        let mut filter = RepeatFilter::default();
        assert_eq!(
            ["a", "a", "b", "a"].map(|text| filter.should_log(text)),
            [true, false, true, true]
        );
        assert!(filter.reset());
        assert!(!filter.reset());
        assert!(filter.should_log("a"));
    }
}
