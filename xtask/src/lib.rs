//! Builds, downloads, VMs and test clusters, for `cargo xtask`, the tests and the benchmarks.

pub mod bench;
pub mod cluster;
pub mod files;
pub mod image;
pub mod install;
pub mod otlp;
pub mod pki;
pub mod process;
pub mod vm;
pub mod wait;
pub mod workspace;
