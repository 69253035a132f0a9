//! Removes reviewed violations from a tuning's status. No I/O.

use palisade_api::Violations;

/// Returns `current` without the violations in `reviewed`, an earlier version of the same status.
/// The record of an executable that has violated the policy since then is kept whole.
pub fn remove_reviewed(current: &Violations, reviewed: &Violations) -> Violations {
    let mut remaining = current.clone();
    remaining.container_violations.retain(|container, counts| {
        counts.retain(|executable, count| reviewed.get_count(container, executable) != Some(count));
        !counts.is_empty()
    });
    let events = current.latest_events.iter().filter(|event| {
        remaining.get_count(&event.container_name, &event.executable).is_some()
            || !reviewed.latest_events.contains(event)
    });
    remaining.latest_events = events.cloned().collect();
    let new_omitted_count = current.count_omitted().saturating_sub(reviewed.count_omitted()).max(0);
    remaining.total_violations = remaining.count_listed().saturating_add(new_omitted_count);
    if remaining.total_violations == 0 { Violations::default() } else { remaining }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// A status with `counts` for the container `app`, one event for each executable, and
    /// `omitted_count` violations without details.
    fn build_status(counts: &[(&str, i64)], omitted_count: i64) -> Violations {
        let time = "2030-01-01T00:00:00Z";
        let build_count = |(path, count): &(&str, i64)| {
            let count = json!({"count": count, "lastObservedMode": "monitor", "lastObservedTimestamp": time});
            (path.to_string(), count)
        };
        let build_event = |(path, _): &(&str, i64)| json!({"containerName": "app", "executable": path, "timestamp": time});
        let status = json!({
            "lastObservedTimestamp": time,
            "totalViolations": counts.iter().map(|(_, count)| count).sum::<i64>() + omitted_count,
            "latestEvents": counts.iter().map(build_event).collect::<Value>(),
            "containerViolations": {"app": counts.iter().map(build_count).collect::<Value>()},
        });
        from_value(status).unwrap()
    }

    #[test]
    fn unchanged_status_is_cleared() {
        let status = build_status(&[("/a", 2), ("/b", 1)], 5);
        assert_eq!(remove_reviewed(&status, &status), Violations::default());
    }

    #[test]
    fn violations_after_review_are_kept() {
        let reviewed = build_status(&[("/repeated", 2), ("/reviewed", 1)], 5);
        let current = build_status(&[("/new", 1), ("/repeated", 3), ("/reviewed", 1)], 7);
        let expected = build_status(&[("/new", 1), ("/repeated", 3)], 2);
        assert_eq!(remove_reviewed(&current, &reviewed), expected);
    }

    #[test]
    fn violation_after_concurrent_acknowledgement_is_kept() {
        let reviewed = build_status(&[("/a", 9)], 5);
        let current = build_status(&[("/a", 1)], 0);
        assert_eq!(remove_reviewed(&current, &reviewed), current);
    }
}
