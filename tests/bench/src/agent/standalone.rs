//! Exec throughput on this machine's kernel, under the agent's standalone commands.

use std::path::Path;

use anyhow::{Result, ensure};
use xtask::files;
use xtask::process::{RunCommand, cmd};
use xtask::workspace::{self, AGENT};

use crate::measurement::{Measurement, compute_percentile};
use crate::policy::{build_policy, build_typical_allow_list};
use crate::setup::build_release;

const ROUND_COUNT: usize = 30;
const EXECS_PER_ROUND: u32 = 1000;

/// Runs the program `$1` `$0` times, and prints the elapsed microseconds.
const EXEC_LOOP: &str = r#"
    start=${EPOCHREALTIME/./}
    for ((i = 0; i < $0; i++)); do "$1" || exit; done
    echo $((${EPOCHREALTIME/./} - start))"#;

pub fn run_benchmark() -> Result<Vec<Measurement>> {
    let build = build_release(&[AGENT])?;
    let (agent, temp_dir) = (build.get_program_path(AGENT)?, workspace::create_temp_dir()?);
    let mut measurements = measure_throughput(agent, temp_dir.path())?;
    measurements.push(measure_repeat_events(agent, temp_dir.path())?);
    Ok(measurements)
}

/// The BPF programs are attached only during `palisade-agent run`, so the baseline rounds have no
/// Palisade overhead.
fn measure_throughput(agent: &Path, temp_dir: &Path) -> Result<Vec<Measurement>> {
    eprintln!(
        "Timing {ROUND_COUNT} rounds of {EXECS_PER_ROUND} execs, alternating with and without the agent"
    );
    let policy = temp_dir.join("policy.json");
    let allowed = [build_typical_allow_list(), vec!["/usr/bin/true".to_owned()]].concat();
    files::write(&policy, build_policy("bench", &["main"], &allowed).to_string())?;
    let measure_rate = |protected: bool, program: &str| -> Result<f64> {
        let mut command = match protected {
            true => cmd!(agent, "run", "--policy", policy, "--"),
            false => cmd!("env", "--"),
        };
        command.args(["/usr/bin/bash", "-c", EXEC_LOOP, &EXECS_PER_ROUND.to_string(), program]);
        Ok(f64::from(EXECS_PER_ROUND) * 1e6
            / command.env("LC_ALL", "C").read_stdout()?.trim().parse::<f64>()?)
    };
    ensure!(
        measure_rate(true, "/usr/bin/uname").is_err(),
        "an unlisted program ran under the policy"
    );

    let mut rates = [Vec::new(), Vec::new()];
    for round in 0..ROUND_COUNT {
        for variant in [round % 2, 1 - round % 2] {
            rates[variant].push(measure_rate(variant == 1, "/usr/bin/true")?);
        }
    }
    let [baseline_rates, protected_rates] = rates;
    let ratios: Vec<_> = protected_rates
        .iter()
        .zip(&baseline_rates)
        .map(|(protected, baseline)| 100.0 * protected / baseline)
        .collect();
    Ok(vec![
        Measurement::new(
            "execs without the agent",
            compute_percentile(&baseline_rates, 50),
            "per second",
        ),
        Measurement::new(
            "execs under a policy",
            compute_percentile(&protected_rates, 50),
            "per second",
        ),
        Measurement::new("  relative to no agent, median", compute_percentile(&ratios, 50), "%"),
        Measurement::new("  lower quartile", compute_percentile(&ratios, 25), "%"),
        Measurement::new("  upper quartile", compute_percentile(&ratios, 75), "%"),
    ])
}

/// Counts events in the agent's debug log, which has one line per ring buffer event.
fn measure_repeat_events(agent: &Path, temp_dir: &Path) -> Result<Measurement> {
    let script = temp_dir.join("script");
    files::write_script(&script, "#!/usr/bin/env true\n")?;
    let count_events = |execs: u32| -> Result<usize> {
        let mut learn = cmd!(agent, "learn", "--log=debug", "--output", temp_dir.join("learned"));
        learn.args(["--", "/usr/bin/bash", "-c", EXEC_LOOP, &execs.to_string()]).arg(&script);
        let output = learn.env("LC_ALL", "C").output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        let event_count = log.matches("an event from the kernel").count();
        ensure!(
            output.status.success() && event_count > 0,
            "`learn` failed or logged no event:\n{log}"
        );
        Ok(event_count)
    };
    let extra_events = count_events(1 + EXECS_PER_ROUND)? as f64 - count_events(1)? as f64;
    Ok(Measurement::new("events for 1,000 repeats while learning", extra_events, "events")
        .with_max_target(0.0)
        .with_baseline(EXECS_PER_ROUND.into()))
}
