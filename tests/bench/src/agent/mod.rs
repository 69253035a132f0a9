//! Benchmarks of the standalone agent, which need no cluster.

pub mod instructions;
pub mod standalone;
