//! Palisade's agent: learns which executables each container runs, and enforces allow-lists.
//!
//! `daemon` (the DaemonSet) and `standalone` drive the `engine`, which resolves policy entries in
//! each container's `rootfs` and writes them to the maps in `bpf`. `nri` is the protocol of the
//! container runtime, and `linux` wraps cgroups, mounts and namespaces.

mod bpf;
pub mod daemon;
pub mod engine;
#[cfg(test)]
mod golden;
pub mod linux;
pub mod log_queue;
pub mod nri;
pub mod rootfs;
pub mod standalone;
mod state_dir;
mod violation_record;

pub use bpf::set_bpf_object;

/// Returns a configuration with a fixed seed, so that property tests are deterministic.
#[cfg(test)]
fn build_proptest_config(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
