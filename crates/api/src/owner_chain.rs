//! Follows ownerReferences from a pod to its workload. The controller and the plugin share these
//! rules, so that they agree on each pod's workload and policy.

use std::iter::successors;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::GroupVersionKind;

/// Bounds the walk, because ownerReferences can form a cycle.
pub const MAX_CHAIN_DEPTH: usize = 16;

/// Yields each reference in the chain that starts at `first`, from the lowest owner to the highest,
/// with the object that `find_owner` returns for it. The chain ends at an owner that is not found,
/// or for which `get_parent` returns `None`.
pub fn walk_owners<'a, Reference, Owner>(
    first: Option<&'a Reference>,
    find_owner: impl Fn(&Reference) -> Option<&'a Owner>,
    get_parent: impl Fn(&'a Owner) -> Option<&'a Reference>,
) -> impl Iterator<Item = (&'a Reference, Option<&'a Owner>)>
where
    Owner: 'a,
{
    let first = first.map(|reference| (reference, find_owner(reference)));
    let chain = successors(first, move |(_, owner)| {
        get_parent((*owner)?).map(|parent| (parent, find_owner(parent)))
    });
    chain.take(MAX_CHAIN_DEPTH)
}

/// Returns the controller among `owners`, or else the first owner. Ignores a Node, which owns the
/// mirror of a static pod but is not a workload.
pub fn select_parent(owners: &[OwnerReference]) -> Option<&OwnerReference> {
    let owner = owners.iter().find(|owner| owner.controller == Some(true)).or(owners.first());
    owner.filter(|owner| owner.api_version != "v1" || owner.kind != "Node")
}

/// Whether an object of this `kind` copies its labels from the template of its parent. Such labels
/// outlive changes to that template, and therefore bind no pod.
pub fn is_template_copy(kind: &str, parent_kind: &str) -> bool {
    kind == "ReplicaSet" || (kind == "Job" && parent_kind == "CronJob")
}

/// Splits the `api_version` of an ownerReference into its group and its version.
pub fn parse_gvk(api_version: &str, kind: &str) -> GroupVersionKind {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    GroupVersionKind::gvk(group, version, kind)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// Walks from object 0, where `parents` has the parent's index for each object.
    fn walk_indexes(parents: &[Option<usize>]) -> Vec<(usize, bool)> {
        let chain = walk_owners(Some(&0), |index| parents.get(*index), Option::as_ref);
        chain.map(|(index, owner)| (*index, owner.is_some())).collect()
    }

    #[test]
    fn walk_ends_at_root_missing_owner_or_depth_limit() {
        assert_eq!(walk_indexes(&[Some(1), None]), [(0, true), (1, true)]);
        assert_eq!(walk_indexes(&[Some(9)]), [(0, true), (9, false)]);
        assert_eq!(walk_indexes(&[Some(1), Some(0)]).len(), MAX_CHAIN_DEPTH);
    }

    #[test]
    fn selects_controller_before_first_owner_and_ignores_node() {
        let select_kind = |owners: &[(&str, bool)]| {
            let owners: Vec<OwnerReference> = owners
                .iter()
                .map(|(kind, is_controller)| {
                    from_value(
                        json!({"apiVersion": "v1", "kind": kind, "controller": is_controller}),
                    )
                    .unwrap()
                })
                .collect();
            select_parent(&owners).map(|owner| owner.kind.clone())
        };
        assert_eq!(select_kind(&[("A", false), ("B", true)]).as_deref(), Some("B"));
        assert_eq!(select_kind(&[("A", false), ("B", false)]).as_deref(), Some("A"));
        assert_eq!(select_kind(&[("Node", true)]), None);
    }
}
