//! The two nodes of a test cluster, and their addresses.

use std::fmt;

use clap::ValueEnum;

/// The configuration directory, as a path on a node.
pub const CONFIG_DIR: &str = "/opt/lab/etc";

/// A node of a test cluster.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Node {
    /// This machine's kernel and cgroups, with containerd 2.
    Host,
    /// A VM with Linux 6.12, cgroup v2 and containerd 1.7.
    Guest,
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Node {
    /// The node's IP address in the cluster's network namespace.
    pub fn address(self) -> &'static str {
        match self {
            Self::Host => "10.99.0.1",
            Self::Guest => "10.99.0.2",
        }
    }

    pub(super) fn pod_cidr(self) -> &'static str {
        match self {
            Self::Host => "10.244.0.0/24",
            Self::Guest => "10.244.1.0/24",
        }
    }
}
