//! Linux interfaces other than eBPF: cgroups, mounts, namespaces and processes.

pub mod cgroup;
pub mod mountinfo;
pub(crate) mod namespace;
pub(crate) mod process;
pub(crate) mod sys;
