//! Reads the resource types that the API server serves.

use std::{collections::HashSet, sync::Arc};

use anyhow::Result;
use kube::{Client, core::discovery::v2::APIGroupDiscovery};

/// One version of one resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiscoveredResource {
    /// The API group, which is empty for the core group.
    pub group: String,
    /// The API version, without the group.
    pub version: String,
    /// The name of the resource in URLs and in webhook rules.
    pub plural: String,
    /// The kind of the resource's objects.
    pub kind: String,
    /// Whether each object belongs to a namespace.
    pub is_namespaced: bool,
    /// Whether this is the most preferred of the group's versions that serve the resource.
    pub is_preferred: bool,
    /// Whether the resource supports the verbs `list` and `watch`.
    pub is_watchable: bool,
    /// The names of the subresources, such as `status`.
    pub subresources: Vec<String>,
}

/// Uses aggregated discovery, which the API server serves from memory, so that an unavailable
/// aggregated API cannot block the read.
pub async fn fetch_resources(client: &Client) -> Result<Arc<[DiscoveredResource]>> {
    let core = client.list_core_api_versions_aggregated().await?.items;
    let groups = client.list_api_groups_aggregated().await?.items;
    Ok(core.into_iter().chain(groups).flat_map(parse_group).collect())
}

fn parse_group(group: APIGroupDiscovery) -> Vec<DiscoveredResource> {
    let name = group.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
    let (mut resources, mut seen) = (Vec::new(), HashSet::new());
    // The API server lists versions in order of preference.
    for version in group.versions {
        for resource in version.resources {
            let kind = resource.response_kind.and_then(|kind| kind.kind);
            let (Some(plural), Some(kind)) = (resource.resource, kind) else { continue };
            let supports_verb = |verb| resource.verbs.iter().any(|supported| supported == verb);
            let subresources = resource.subresources.into_iter();
            resources.push(DiscoveredResource {
                group: name.clone(),
                version: version.version.clone().unwrap_or_default(),
                is_preferred: seen.insert(plural.clone()),
                plural,
                kind,
                is_namespaced: resource.scope.as_deref() == Some("Namespaced"),
                is_watchable: supports_verb("list") && supports_verb("watch"),
                subresources: subresources.filter_map(|entry| entry.subresource).collect(),
            });
        }
    }
    resources
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn resource_is_preferred_at_the_first_version_that_serves_it() {
        let resource = |plural: &str| json!({"resource": plural, "responseKind": {"kind": "K"}});
        let group = json!({"metadata": {"name": "g"}, "versions": [
            {"version": "v1", "resources": [resource("old")]},
            {"version": "v1beta1", "resources": [resource("old"), resource("new")]},
        ]});
        let resources = parse_group(serde_json::from_value(group).unwrap());
        let actual = resources
            .iter()
            .map(|resource| (&*resource.version, &*resource.plural, resource.is_preferred));
        let expected = [("v1", "old", true), ("v1beta1", "old", false), ("v1beta1", "new", true)];
        assert_eq!(actual.collect::<Vec<_>>(), expected);
    }
}
