//! Detects when a pod's init containers run again in the same sandbox, as they do after
//! `RestartAllContainers`. What they write to a volume then is not drift.
//!
//! The container runtime does not say which containers are init containers. For each container,
//! they are those that had started and ended before its own first start.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use palisade_ebpf::MAX_INIT_RERUNS;
use serde::{Deserialize, Serialize};

/// The reruns in one pod, by the name of each container that has init containers.
#[derive(Default, Serialize, Deserialize)]
pub struct InitReruns(BTreeMap<String, RerunHistory>);

#[derive(Default, Serialize, Deserialize)]
struct RerunHistory {
    init_containers: BTreeSet<String>,
    /// The start of the first init container that has run since this container ended.
    pending_since: Option<u64>,
    intervals: Vec<Range<u64>>,
}

impl InitReruns {
    /// Returns whether no container of the pod has init containers.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Records that the container `name` starts at the time `started`. `known` has the names of all
    /// containers that have started before, and `running` of those that have not ended.
    ///
    /// Returns the intervals from each rerun to the following start of the container `name`.
    pub fn record_start(
        &mut self,
        name: &str,
        started: u64,
        known: &BTreeSet<&str>,
        running: &BTreeSet<&str>,
    ) -> Vec<Range<u64>> {
        for (other, history) in &mut self.0 {
            if history.init_containers.contains(name) && !running.contains(other.as_str()) {
                history.pending_since.get_or_insert(started);
            }
        }
        if !known.contains(name) {
            for ended in known.difference(running) {
                self.0.entry(name.into()).or_default().init_containers.insert((*ended).into());
            }
        }
        let Some(history) = self.0.get_mut(name) else { return Vec::new() };
        history.intervals.extend(history.pending_since.take().map(|since| since..started));
        history.intervals.drain(..history.intervals.len().saturating_sub(MAX_INIT_RERUNS));
        history.intervals.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Replays `events`, in which `+name` is a start and `-name` an end at the time of its index.
    /// Returns the intervals of the last start.
    fn replay_events(events: &str) -> Vec<(u64, u64)> {
        let (mut reruns, mut intervals) = (InitReruns::default(), Vec::new());
        let (mut known, mut running) = (BTreeSet::new(), BTreeSet::new());
        for (time, event) in (0..).zip(events.split_whitespace()) {
            let name = &event[1..];
            if event.starts_with('+') {
                intervals = reruns.record_start(name, time, &known, &running);
                known.insert(name);
                running.insert(name);
            } else {
                running.remove(name);
            }
        }
        intervals.into_iter().map(|interval| (interval.start, interval.end)).collect()
    }

    #[test]
    fn interval_spans_from_first_rerun_init_container_to_restart() {
        let events = "+a -a +b -b +app -app +a -a +a -a +b -b +app";
        assert_eq!(replay_events(events), [(6, 12)]);
        assert_eq!(replay_events(&format!("{events} -app +app")), [(6, 12)]);
    }

    #[test]
    fn restart_without_init_rerun_adds_no_interval() {
        for events in [
            "+init -init +app -app +app",
            "+sidecar +app -app -sidecar +sidecar +app",
            "+app +peer -app -peer +peer +app",
            "+peer -peer +app +peer -app +app",
        ] {
            assert_eq!(replay_events(events), [], "{events}");
        }
    }

    #[test]
    fn keeps_latest_intervals() {
        let intervals = replay_events(&"+init -init +app -app ".repeat(MAX_INIT_RERUNS + 3));
        assert_eq!((intervals.len(), intervals[0]), (MAX_INIT_RERUNS, (12, 14)));
    }
}
