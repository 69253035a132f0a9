//! Parses the ConfigMap that lists each node's agent and carries the uninstall request.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use kube::ResourceExt;
use palisade_api::NodeAgent;

/// The annotation whose value is the expiry time of the uninstall request.
pub const UNINSTALL_ANNOTATION: &str = "security.rancher.io/release-until";

/// The content of the agents' ConfigMap.
#[derive(Default)]
pub struct StoredAgents {
    pub by_node: BTreeMap<String, NodeAgent>,
    /// The expiry time of the uninstall request, if the pre-delete Job has made one.
    pub uninstall_until: Option<Timestamp>,
}

impl StoredAgents {
    /// Parses the ConfigMap, and skips invalid values.
    pub fn from_object(config_map: &ConfigMap) -> Self {
        let expiry = config_map.annotations().get(UNINSTALL_ANNOTATION);
        let uninstall_until = expiry.and_then(|expiry| expiry.parse().ok());
        Self { by_node: NodeAgent::parse_all(config_map), uninstall_until }
    }
}
