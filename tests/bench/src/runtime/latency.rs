//! The latency from a policy edit to its enforcement.

use std::io::{BufRead, BufReader};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use palisade_tests::{Background, BlockingApi};
use xtask::cluster::Kubectl;

use super::workload;
use crate::measurement::{Measurement, compute_percentile};
use crate::policy::{build_policy, build_typical_allow_list};

const EDIT_COUNT: usize = 200;

/// Runs `true` in a loop, and prints the verdict and a timestamp whenever the verdict changes.
const EXEC_LOOP: &str = r#"
    while ((SECONDS < 180)); do
        if /usr/bin/true; then verdict=allowed; else verdict=blocked; fi 2>/dev/null
        [[ $verdict == "$previous_verdict" ]] || echo "$verdict $EPOCHREALTIME"
        previous_verdict=$verdict
    done"#;

/// Measures the time from sending an edit to the API server until an exec gets the new verdict.
pub fn measure_edit_latency(kubectl: &Kubectl, api: &BlockingApi) -> Result<[Measurement; 4]> {
    eprintln!("Editing a policy {EDIT_COUNT} times");
    let blocking_entries = build_typical_allow_list();
    let allowing_entries = [&blocking_entries[..], &["/usr/bin/true".to_owned()]].concat();
    workload::start_pod(kubectl, api, "edit", &["main"], Some(&blocking_entries))?;

    let mut exec = Background::start(
        &mut kubectl.build_command(&["exec", "edit", "--", "bash", "-c", EXEC_LOOP]),
    )?;
    let mut changes = BufReader::new(exec.stdout()?).lines();
    let mut next_change = |expected: &str| -> Result<f64> {
        let line = changes.next().with_context(|| format!("the exec was never {expected}"))??;
        let time = line
            .strip_prefix(expected)
            .with_context(|| format!("expected the verdict {expected}, got {line:?}"))?;
        Ok(time.trim().parse()?)
    };
    next_change("blocked")?;

    let (mut samples, mut write_times) = (Vec::new(), Vec::new());
    for (verdict, allowed) in [("allowed", &allowing_entries), ("blocked", &blocking_entries)]
        .iter()
        .cycle()
        .take(EDIT_COUNT)
    {
        let policy = build_policy("edit", &["main"], allowed);
        let sent_at = SystemTime::now();
        workload::apply_object(api, workload::POLICIES, &policy)?;
        write_times.push(sent_at.elapsed()?.as_secs_f64() * 1e3);
        samples.push(
            (next_change(verdict)? - sent_at.duration_since(UNIX_EPOCH)?.as_secs_f64()) * 1e3,
        );
    }
    let propagation_times: Vec<_> =
        samples.iter().zip(&write_times).map(|(total, write)| total - write).collect();
    drop(exec);
    workload::delete_all_pods(kubectl)?;
    Ok([
        Measurement::new(
            "policy edit to enforcement, median",
            compute_percentile(&samples, 50),
            "ms",
        ),
        Measurement::new("policy edit to enforcement, p99", compute_percentile(&samples, 99), "ms")
            .with_max_target(50.0),
        Measurement::new(
            "  until the API server responds, p99",
            compute_percentile(&write_times, 99),
            "ms",
        ),
        Measurement::new(
            "  after the response, p99",
            compute_percentile(&propagation_times, 99),
            "ms",
        ),
    ])
}
