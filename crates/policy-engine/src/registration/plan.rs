//! Computes the webhook rules that the policies need, from the cluster's resources.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use palisade_api::gate::Operation;

use super::{
    partition::{Partition, Partitioner},
    scope::Scope,
};
use crate::{EXEMPT_KINDS, Kind, Policy, discovery::DiscoveredResource};

/// The requests that the API server must send to the gate.
pub struct Plan<'a> {
    discovered_resources: &'a [DiscoveredResource],
    /// Keyed by group, resource with its subresource, and operation.
    rules: BTreeMap<(&'a str, String, Operation), DesiredRule<'a>>,
}

#[derive(Default)]
struct DesiredRule<'a> {
    /// The versions that policies name. The API server converts a request in any other version to
    /// one of these, so that the request cannot bypass the webhook.
    versions: BTreeSet<&'a str>,
    partitioner: Partitioner,
}

/// The callers whose requests the API server sends to a webhook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CallerFilter {
    /// Requires a match condition, for which the API server converts the whole object.
    ExceptNodesAndGate,
    All,
}

impl CallerFilter {
    /// Pod creation omits the match condition, which adds a tenth to its cost. A node creates only
    /// mirror pods, which run whether or not the request succeeds, and the gate creates no pods.
    fn for_request(group: &str, resource: &str, operation: Operation) -> Self {
        match (group, resource, operation) {
            ("", "pods", Operation::Create) => Self::All,
            _ => Self::ExceptNodesAndGate,
        }
    }
}

/// Which of a policy's kinds match a discovered resource.
#[derive(Debug, Default, PartialEq)]
pub struct KindMatches {
    /// Whether any kind matches.
    pub has_match: bool,
    /// The kinds that match no resource.
    pub missing: BTreeSet<String>,
}

impl<'a> Plan<'a> {
    /// Creates a plan without policies.
    pub fn new(discovered_resources: &'a [DiscoveredResource]) -> Self {
        Self { discovered_resources, rules: BTreeMap::new() }
    }

    /// Adds the requests in `scopes` that `policy` can match.
    pub fn add(&mut self, policy: &Policy, scopes: &[Scope]) -> KindMatches {
        let fails_closed = policy.fails_closed();
        let mut matches = KindMatches::default();
        for (kind, operation) in policy.get_request_kinds() {
            let resources = find_resources(self.discovered_resources, &kind);
            matches.has_match |= !resources.is_empty();
            matches.missing.extend(resources.is_empty().then(|| format_kind(&kind)));
            for (discovered, resource) in resources {
                let desired =
                    self.rules.entry((&discovered.group, resource, operation)).or_default();
                desired.versions.extend(kind.version.as_ref().map(|_| &*discovered.version));
                for scope in scopes.iter().filter_map(|scope| scope.for_resource(discovered)) {
                    desired.partitioner.add(scope, fails_closed);
                }
            }
        }
        matches
    }

    /// Returns the rules of each webhook.
    pub(super) fn build_webhook_rules(
        &self,
    ) -> BTreeMap<(Partition, CallerFilter), Vec<RuleWithOperations>> {
        let mut operations = BTreeMap::<_, Vec<_>>::new();
        for ((group, resource, operation), desired) in &self.rules {
            for partition in desired.partitioner.build_partitions() {
                let partition = (partition, CallerFilter::for_request(group, resource, *operation));
                let key = (partition, *group, &desired.versions, resource);
                operations.entry(key).or_default().push(operation.as_str());
            }
        }
        let mut resources = BTreeMap::<_, Vec<_>>::new();
        for ((partition, group, versions, resource), operations) in operations {
            let key = (partition, group, versions, operations);
            resources.entry(key).or_default().push(&**resource);
        }
        let mut webhooks = BTreeMap::<_, Vec<_>>::new();
        for ((partition, group, versions, operations), resources) in resources {
            let versions =
                if versions.is_empty() { vec!["*"] } else { versions.iter().copied().collect() };
            let rule = build_rule(group, &versions, &operations, &resources);
            webhooks.entry(partition).or_default().push(rule);
        }
        webhooks
    }
}

pub fn build_rule(
    group: &str,
    versions: &[&str],
    operations: &[&str],
    resources: &[&str],
) -> RuleWithOperations {
    let to_list = |items: &[&str]| Some(items.iter().map(ToString::to_string).collect());
    RuleWithOperations {
        api_groups: to_list(&[group]),
        api_versions: to_list(versions),
        operations: to_list(operations),
        resources: to_list(resources),
        scope: Some("*".to_owned()),
    }
}

/// Returns each resource that `expected` matches, with its plural and any subresource.
fn find_resources<'a>(
    discovered_resources: &'a [DiscoveredResource],
    expected: &Kind,
) -> Vec<(&'a DiscoveredResource, String)> {
    let requested = expected.subresource.as_deref();
    let mut resources = Vec::new();
    for discovered @ DiscoveredResource { group, version, kind, plural, .. } in discovered_resources
    {
        if !expected.matches_gvk(group, version, kind) || EXEMPT_KINDS.contains(&(group, kind)) {
            continue;
        }
        if matches!(requested, None | Some("*")) {
            resources.push((discovered, plural.clone()));
        }
        for name in &discovered.subresources {
            if requested == Some("*") || requested == Some(name) {
                resources.push((discovered, format!("{plural}/{name}")));
            }
        }
    }
    resources
}

fn format_kind(Kind { group, version, kind, subresource }: &Kind) -> String {
    let kind = Some(kind.as_deref().unwrap_or("*"));
    let parts = [group.as_deref(), version.as_deref(), kind, subresource.as_deref()];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn build_resource(
        group: &str,
        version: &str,
        kind: &str,
        subresources: &[&str],
    ) -> DiscoveredResource {
        DiscoveredResource {
            group: group.into(),
            version: version.into(),
            plural: kind.to_lowercase() + "s",
            kind: kind.into(),
            is_namespaced: kind != "Node",
            is_preferred: true,
            is_watchable: true,
            subresources: subresources.iter().map(|name| name.to_string()).collect(),
        }
    }

    /// Returns one line for each webhook rule, and the kinds that match no resource.
    fn format_plan(policies: &[(&str, Value)]) -> (Vec<String>, Vec<String>) {
        let discovered_resources = [
            build_resource("", "v1", "Pod", &["ephemeralcontainers", "exec", "status"]),
            build_resource("", "v1", "Node", &[]),
            build_resource("apps", "v1", "Deployment", &["scale"]),
            build_resource("coordination.k8s.io", "v1", "Lease", &[]),
            build_resource("example.com", "v1", "Widget", &[]),
            build_resource("example.com", "v2", "Widget", &[]),
        ];
        let (mut plan, mut missing) = (Plan::new(&discovered_resources), Vec::new());
        for (action, resources) in policies {
            let rule =
                json!({"name": "r", "match": {"resources": resources}, "validate": {"deny": {}}});
            let spec = json!({"validationFailureAction": action, "rules": [rule]});
            let scopes =
                Vec::from_iter(Scope::from_policy(&palisade_api::parse_spec(&spec).unwrap()));
            let policy = Policy::compile(&json!({"metadata": {"name": "p"}, "spec": spec}), &[]);
            missing.extend(plan.add(&policy.unwrap(), &scopes).missing);
        }
        let lines = plan.build_webhook_rules().into_iter().flat_map(|((partition, _), rules)| {
            rules.into_iter().map(move |rule| {
                let lists = [rule.operations, rule.api_versions, rule.resources];
                let lists = lists.map(|list| list.unwrap().join(",")).join(" ");
                format!(
                    "{lists} closed={} requirements={}",
                    partition.fails_closed,
                    partition.requirements.len()
                )
            })
        });
        (lines.collect(), missing)
    }

    #[test]
    fn registers_only_matched_resources_and_audit_rules_fail_open() {
        let pods = json!({"kinds": ["Pod"], "operations": ["UPDATE"], "namespaces": ["shop"]});
        let others =
            json!({"kinds": ["example.com/v2/Widget", "Deployment"], "operations": ["UPDATE"]});
        let expected = [
            "UPDATE v2 widgets closed=false requirements=0",
            "UPDATE * deployments closed=false requirements=1",
            "UPDATE * pods,pods/ephemeralcontainers closed=true requirements=1",
            "UPDATE * deployments closed=true requirements=1",
        ];
        assert_eq!(format_plan(&[("Enforce", pods), ("Audit", others)]).0, expected);
    }

    #[test]
    fn policy_for_named_namespaces_is_not_registered_for_cluster_scoped_kinds() {
        let nodes =
            |field: &str, value| json!({"kinds": ["Node"], "operations": ["DELETE"], field: value});
        assert_eq!(format_plan(&[("Enforce", nodes("namespaces", json!(["shop"])))]).0, [""; 0]);
        let unlabelled = json!({"matchExpressions": [{"key": "a", "operator": "DoesNotExist"}]});
        let (lines, _) = format_plan(&[("Enforce", nodes("namespaceSelector", unlabelled))]);
        assert_eq!(lines, ["DELETE * nodes closed=true requirements=0"]);
    }

    #[test]
    fn wildcard_excludes_leases_and_unknown_kinds_are_reported() {
        let all = json!({"kinds": ["*", "Gadget", "Pod/nothing"], "operations": ["DELETE"]});
        let (lines, missing) = format_plan(&[("Enforce", all)]);
        let expected = ["nodes,pods", "deployments", "widgets"];
        assert_eq!(
            lines,
            expected.map(|resources| format!("DELETE * {resources} closed=true requirements=0"))
        );
        assert_eq!(missing, ["Gadget", "Pod/nothing"]);
    }
}
