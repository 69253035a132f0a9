//! The latency that Palisade adds to a container's start.

use anyhow::{Context, Result, ensure};
use palisade_tests::BlockingApi;
use tokio::runtime::Runtime;
use xtask::cluster::Cluster;

use super::{nri_timer::NriTimer, workload};
use crate::measurement::{Measurement, compute_percentile};

/// Each container's time in CreateContainer plus StartContainer, in milliseconds.
pub struct StartDurations {
    /// The total time in containerd.
    total: Vec<f64>,
    /// The time between two timing NRI plugins, one called before Palisade's plugins and one after.
    in_plugins: Vec<f64>,
}

/// Starts the 100 benchmark containers, and leaves them running.
pub fn measure_container_starts(
    cluster: &Cluster,
    api: &BlockingApi,
    is_protected: bool,
) -> Result<StartDurations> {
    let runtime = Runtime::new()?;
    let timer = runtime.block_on(NriTimer::register())?;
    let timer_task = runtime.spawn(timer.measure_starts(workload::CONTAINER_COUNT));
    let containers = workload::start_benchmark_pods(&cluster.kubectl, api, is_protected)?;
    let in_plugins = runtime.block_on(timer_task)??;

    let log = fs_err::read_to_string(cluster.log_directory().join("containerd.log"))?;
    Ok(StartDurations {
        total: containers.iter().map(|id| parse_start_duration(&log, id)).collect::<Result<_>>()?,
        in_plugins,
    })
}

/// Compares the `protected` starts with the `baseline` starts from before Palisade was installed.
pub fn summarize_added_latency(
    baseline: &StartDurations,
    protected: &StartDurations,
) -> [Measurement; 5] {
    let added_latency = |percent| {
        compute_percentile(&protected.in_plugins, percent)
            - compute_percentile(&baseline.in_plugins, 50)
    };
    let median_total = |starts: &StartDurations| compute_percentile(&starts.total, 50);
    [
        Measurement::new("added to a container's start, median", added_latency(50), "ms"),
        Measurement::new("added to a container's start, p99", added_latency(99), "ms")
            .with_max_target(5.0),
        Measurement::new(
            "  the same p99 with no Palisade",
            compute_percentile(&baseline.in_plugins, 99)
                - compute_percentile(&baseline.in_plugins, 50),
            "ms",
        ),
        Measurement::new(
            "  total start time without Palisade, median",
            median_total(baseline),
            "ms",
        ),
        Measurement::new("  total start time with Palisade, median", median_total(protected), "ms"),
    ]
}

/// Divides the CPU time and run queue wait time between two readings by the 100 containers.
pub fn summarize_scheduler_times(before: [f64; 2], after: [f64; 2]) -> [Measurement; 2] {
    let per_container =
        |index: usize| (after[index] - before[index]) / workload::CONTAINER_COUNT as f64;
    [
        Measurement::new("  agent and guard CPU time, per container", per_container(0), "ms"),
        Measurement::new("  run queue wait, per container", per_container(1), "ms"),
    ]
}

/// Returns the start duration of container `id` in milliseconds. Containers start one at a time, so
/// the log line that begins a call is the last line for that call type before the call's end.
fn parse_start_duration(log: &str, id: &str) -> Result<f64> {
    let duration = |call: &str, end_marker: String| {
        let mut lines = log.lines().rev().filter(|line| line.contains(call));
        let end = parse_seconds_of_day(lines.find(|line| line.contains(&end_marker))?)?;
        Some((end - parse_seconds_of_day(lines.next()?)?).rem_euclid(86_400.0))
    };
    let create = duration("CreateContainer within", format!(r#"returns container id \"{id}"#));
    let start = duration("StartContainer for", format!(r#"{id}\" returns successfully"#));
    let (create, start) =
        create.zip(start).with_context(|| format!("containerd did not log {id}"))?;
    ensure!(create + start < 60.0, "containerd's log is out of order around {id}");
    Ok((create + start) * 1e3)
}

/// Parses the time of day in `time="2000-01-01T14:19:55.694213629Z" ...`.
fn parse_seconds_of_day(line: &str) -> Option<f64> {
    let clock = line.split_once('T')?.1.split(['Z', '+', '-']).next()?;
    clock.split(':').try_fold(0.0, |total, part| Some(total * 60.0 + part.parse::<f64>().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_duration_sums_both_calls_and_excludes_the_gap() {
        let log = r#"
time="2000-01-01T23:59:59.990Z" msg="CreateContainer within sandbox \"s\" for container a"
time="2000-01-02T00:00:00.010Z" msg="CreateContainer within sandbox \"s\" returns container id \"c1\""
time="2000-01-02T00:00:01.000Z" msg="StartContainer for \"c1\""
time="2000-01-02T00:00:01.050Z" msg="StartContainer for \"c1\" returns successfully"
time="2000-01-02T00:00:02.000Z" msg="StartContainer for \"c2\"""#;
        assert_eq!(parse_start_duration(log, "c1").unwrap().round(), 70.0);
        assert!(parse_start_duration(log, "c2").is_err());
    }
}
