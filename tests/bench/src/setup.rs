//! The release build and the temporary cluster of a benchmark.

use anyhow::Result;
use palisade_tests::run_in_cluster_network;
use xtask::bench::CLUSTER_NAME;
use xtask::cluster::{self, Cluster, Node};
use xtask::workspace::{self, AGENT, Build, CONTROLLER, PLUGIN, Profile};

/// Builds `programs` with the release profile.
pub fn build_release(programs: &[&str]) -> Result<Build> {
    Build::new(Profile::Release, programs, &[])
}

/// Builds the product and `extra_programs` with the release profile, while downloading the
/// cluster's programs.
pub fn build_for_cluster(extra_programs: &[&str]) -> Result<Build> {
    let programs = [&[AGENT, CONTROLLER, PLUGIN], extra_programs].concat();
    let prefetch = || cluster::prefetch(&[Node::Host]);
    Ok(workspace::build_concurrently(|| build_release(&programs), prefetch)?.0)
}

/// Runs `action` in the network namespace of a new cluster, then removes the cluster.
pub fn with_cluster<T: Send>(action: impl FnOnce(&Cluster) -> Result<T> + Send) -> Result<T> {
    Cluster::with_temporary(CLUSTER_NAME, |cluster| run_in_cluster_network(|| action(cluster)))
}
