//! Benchmarks of the audit component.

mod cluster;
mod commits;
mod config_map;
mod mock_server;

use anyhow::Result;

use self::commits::TreeShape;
use crate::measurement::Measurement;
use crate::setup::{build_for_cluster, with_cluster};

const HELM_VALUES: [&str; 2] = ["gate.enabled=false", "runtime.enabled=false"];

/// For each tree: its description; its directory count, files per directory and changes per round;
/// and the minimum ratio of Palisade's commit rate to that of `git fast-import`.
const TREES: [(&str, [usize; 3], f64); 3] = [
    ("100 directories of 100 files", [100, 100, 5000], 2.0),
    ("100 directories of 1,000 files", [100, 1000, 2000], 1.0),
    ("one directory of 10,000 files", [1, 10_000, 500], 1.0),
];

pub fn run_benchmark() -> Result<Vec<Measurement>> {
    let build = build_for_cluster(&[])?;
    let mut measurements = Vec::new();
    for (tree, [directories, files, changes], min_ratio) in TREES {
        eprintln!("Committing to {tree}");
        let rates = commits::measure_rates(TreeShape { directories, files, changes })?;
        let ratio = rates.palisade / rates.fast_import;
        measurements.extend([
            Measurement::new(format!("commits, {tree}"), rates.palisade, "per second")
                .with_baseline(rates.fast_import.round()),
            Measurement::new("  relative to git fast-import", ratio, "times")
                .with_min_target(min_ratio),
            Measurement::new("  git add and git commit", rates.porcelain, "per second"),
        ]);
    }
    measurements.extend(with_cluster(|cluster| {
        cluster.install(&build, &HELM_VALUES)?;
        cluster::run_benchmark()
    })?);
    Ok(measurements)
}
