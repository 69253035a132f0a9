//! Status conditions that keep their transition time until their status changes.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

/// Builds the conditions that replace `previous`.
pub struct Conditions<'a> {
    pub previous: &'a [Condition],
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Conditions<'_> {
    /// Builds a condition. Its transition time is `now`, unless `previous` has the same status.
    pub fn build(
        &self,
        condition_type: &str,
        is_true: bool,
        reason: &str,
        message: &str,
    ) -> Condition {
        let status = if is_true { "True" } else { "False" };
        let unchanged =
            self.previous.iter().find(|old| old.type_ == condition_type && old.status == status);
        Condition {
            type_: condition_type.to_owned(),
            status: status.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            observed_generation: self.generation,
            last_transition_time: unchanged
                .map_or_else(|| to_api_time(self.now), |old| old.last_transition_time.clone()),
        }
    }

    /// Builds a condition that is false with the reason and the message in `failure`, and otherwise
    /// true with `success_reason`.
    pub fn build_from_failure(
        &self,
        condition_type: &str,
        success_reason: &str,
        failure: Option<(&str, String)>,
    ) -> Condition {
        match failure {
            Some((reason, message)) => self.build(condition_type, false, reason, &message),
            None => self.build(condition_type, true, success_reason, ""),
        }
    }
}

/// Truncates `time` to whole seconds, as the API server does, so that it reads back equal.
pub fn to_api_time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}
