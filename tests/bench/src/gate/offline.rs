//! Compares `eval` and `jp` with the Kyverno CLI. Both tools get the same policies and pods, and
//! must produce the same result.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use xtask::files;
use xtask::install::conda::KYVERNO;
use xtask::process::cmd;
use xtask::workspace::{self, PLUGIN};

use super::fixture::{COMPLIANT_POD, VIOLATING_POD, load_checks};
use crate::measurement::{Measurement, compute_percentile};
use crate::setup::build_release;

const RUN_COUNT: usize = 9;
const POD_COUNTS: [usize; 2] = [1, 2000];
/// One pod in this many violates every check. The other pods violate none.
const VIOLATING_POD_INTERVAL: usize = 10;
const MESSAGE: &str = "breaks this check";
const QUERY: &str = "length(items[].spec.containers[].image)";

pub fn run_benchmark() -> Result<Vec<Measurement>> {
    let build = build_release(&[PLUGIN])?;
    let (plugin, kyverno) = (build.get_program_path(PLUGIN)?, KYVERNO.get_program_path("kyverno")?);
    let temp_dir = workspace::create_temp_dir()?;
    let [palisade_policies, kyverno_policies, yaml, json] =
        ["palisade.yaml", "kyverno.yaml", "pods.yaml", "pods.json"]
            .map(|name| temp_dir.path().join(name));
    let checks = load_checks()?;
    write_documents(&palisade_policies, &build_policies("security.rancher.io/v1alpha1", &checks))?;
    write_documents(&kyverno_policies, &build_policies("kyverno.io/v1", &checks))?;

    let mut measurements = Vec::new();
    for count in POD_COUNTS {
        eprintln!("Timing {RUN_COUNT} runs on {count} pods, alternating Palisade and Kyverno");
        let pods = build_pods(count)?;
        write_documents(&yaml, &pods)?;
        files::write(&json, json!({"items": pods}).to_string())?;

        let expected_failures = count.div_ceil(VIOLATING_POD_INTERVAL) * checks.len();
        let eval = || {
            Ok([
                cmd!(plugin, "eval", "--policy", palisade_policies, "--resource", yaml),
                cmd!(kyverno, "apply", kyverno_policies, "--resource", yaml),
            ])
        };
        let is_expected_output =
            |stdout: &str| stdout.matches(MESSAGE).count() == expected_failures;
        measurements.push(compare_durations(
            format!("eval, {count} pods"),
            eval,
            is_expected_output,
        )?);

        let jp = || {
            let mut palisade_jp = cmd!(plugin, "jp", QUERY);
            palisade_jp.stdin(fs_err::File::open(&json)?.into_file());
            Ok([palisade_jp, cmd!(kyverno, "jp", "query", "--input", json, QUERY)])
        };
        let containers = pods.iter().filter_map(|pod| pod["spec"]["containers"].as_array());
        let images = containers.flatten().count().to_string();
        let is_expected_output = |stdout: &str| stdout.lines().last() == Some(&images);
        measurements.push(compare_durations(format!("jp, {count} pods"), jp, is_expected_output)?);
    }
    Ok(measurements)
}

/// Measures the median duration of the first command, with the second command as the baseline.
fn compare_durations(
    name: String,
    commands: impl Fn() -> Result<[Command; 2]>,
    is_expected_output: impl Fn(&str) -> bool,
) -> Result<Measurement> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..RUN_COUNT {
        for (mut command, times) in commands()?.into_iter().zip(&mut times) {
            let start = Instant::now();
            let output = command.output()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
            let [stdout, stderr] =
                [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            ensure!(
                is_expected_output(&stdout),
                "{command:?} printed an unexpected result:\n{stdout}{stderr}"
            );
        }
    }
    let [palisade_median, kyverno_median] = times.map(|times| compute_percentile(&times, 50));
    Ok(Measurement::new(name, palisade_median, "ms")
        .with_max_target((kyverno_median / 2.0).round())
        .with_baseline(kyverno_median.round()))
}

fn build_policies(api_version: &str, checks: &Map<String, Value>) -> Vec<Value> {
    let policy = |(name, condition): (&String, &Value)| {
        let rule = json!({
            "name": name,
            "match": {"any": [{"resources": {"kinds": ["Pod"]}}]},
            "validate": {"message": MESSAGE, "deny": {"conditions": {"all": [condition]}}},
        });
        json!({
            "apiVersion": api_version,
            "kind": "ClusterPolicy",
            "metadata": {"name": name},
            "spec": {"validationFailureAction": "Enforce", "background": false, "rules": [rule]},
        })
    };
    checks.iter().map(policy).collect()
}

fn build_pods(count: usize) -> Result<Vec<Value>> {
    let compliant: Value = serde_saphyr::from_str(COMPLIANT_POD)?;
    let violating: Value = serde_saphyr::from_str(VIOLATING_POD)?;
    let pod = |index: usize| {
        let mut pod =
            if index.is_multiple_of(VIOLATING_POD_INTERVAL) { &violating } else { &compliant }
                .clone();
        pod["metadata"]["name"] = format!("web-{index}").into();
        pod
    };
    Ok((0..count).map(pod).collect())
}

fn write_documents(path: &Path, documents: &[Value]) -> Result<()> {
    files::write(path, serde_saphyr::to_string_multiple(documents)?)
}
