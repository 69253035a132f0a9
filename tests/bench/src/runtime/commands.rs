//! The wall-clock time of user commands, on a small and on a large input.

use std::{fs, path::Path, time::Instant};

use anyhow::Result;
use palisade_tests::{
    CommandBuilder, Namespace, Node, build_cluster_command, create_temp_directory, kubectl,
    manifest::*,
};
use serde_json::json;

use crate::measurement::{Measurement, compute_median};

const RUN_COUNT: usize = 9;

pub fn run_benchmark() -> Result<Vec<Measurement>> {
    let mut measurements = Vec::new();
    let dir = create_temp_directory();
    for (workload_count, entries) in [(1, 20), (1000, 4000)] {
        let ns = Namespace::new("commands", Node::Host);
        let entries: Vec<_> =
            (1..entries).map(|index| format!("/opt/app/bin/tool-{index}")).collect();
        let entries: Vec<_> = entries.iter().map(String::as_str).chain([UNAME]).collect();
        measurements.extend(measure_cluster_commands(&ns, workload_count, &entries)?);
        measurements.push(measure_standalone_command(dir.path(), &entries)?);
    }
    Ok(measurements)
}

fn measure_cluster_commands(
    ns: &Namespace,
    workload_count: usize,
    entries: &[&str],
) -> Result<Vec<Measurement>> {
    let items = (0..workload_count).flat_map(|index| {
        let name = format!("job-{index}");
        let job =
            with_policy_label(ns.build_workload("CronJob", &name, build_sleep_pod_spec()), &name);
        [build_policy(&name, "protect", &entries[..20]), job]
    });
    ns.kubectl("create -f -").input(build_list(items)).try_run()?;
    ns.wait_until_enforced(&format!("job-{}", workload_count - 1), 0);
    let size = format!("{workload_count} workloads");
    let mut measurements = vec![measure_command("kubectl get", &size, || {
        ns.kubectl("get cronjobs,workloadpolicies")
    })?];
    for command in ["status", "violations", "export policy cronjob/job-0", "protect job-0"] {
        let name = command.split(' ').next().unwrap_or_default();
        measurements.push(measure_command(name, &size, || {
            kubectl("palisade --namespace").arg(&ns.name).args(command)
        })?);
    }
    let large_policy = build_policy("new", "protect", entries);
    let create = || ns.kubectl("create --dry-run=server -f -").input(&large_policy);
    let size = format!("{} entries", entries.len());
    measurements.push(measure_command("kubectl create, a policy", &size, create)?);
    Ok(measurements)
}

fn measure_standalone_command(dir: &Path, entries: &[&str]) -> Result<Measurement> {
    let file = dir.join("policy.json");
    let spec = json!({"mode": "protect", "rulesByContainer": {"main": build_rules(entries)}});
    fs::write(&file, build_resource("WorkloadPolicy", "main", spec).to_string())?;
    let run = || {
        build_cluster_command("plugins/palisade-agent", "run --policy")
            .arg(file.display())
            .arg("--")
            .arg(UNAME)
    };
    measure_command("palisade-agent run", &format!("{} entries", entries.len()), run)
}

fn measure_command(
    name: &str,
    size: &str,
    command: impl Fn() -> CommandBuilder,
) -> Result<Measurement> {
    let mut times = Vec::new();
    for command in (0..RUN_COUNT).map(|_| command()) {
        let start = Instant::now();
        command.try_run()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(Measurement::new(format!("{name}, {size}"), compute_median(&times), "ms"))
}
