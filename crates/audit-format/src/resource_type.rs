//! The identity of a Kubernetes resource type.

use std::fmt;

/// A resource at one API version, displayed as `apps/v1/deployments` or `v1/nodes`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ResourceType {
    /// The API group, which is empty for the core group.
    pub group: String,
    /// The API version without the group, such as `v1`.
    pub version: String,
    /// The resource's plural name, such as `deployments`.
    pub plural: String,
    /// The kind of the resource's objects, such as `Deployment`.
    pub kind: String,
}

impl ResourceType {
    /// Returns the `apiVersion` of the resource's objects, such as `apps/v1` or `v1`.
    pub fn api_version(&self) -> String {
        match self.group.as_str() {
            "" => self.version.clone(),
            group => [group, &self.version].join("/"),
        }
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.api_version(), self.plural)
    }
}
