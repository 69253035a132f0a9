//! The namespaces that a policy can match, in a form that a webhook's `namespaceSelector` can
//! express.
//!
//! A scope may be wider than the policy, and is never narrower.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use palisade_api::gate::{ClusterPolicySpec, Match, ResourceFilter, Resources, SelectorOperator};

use crate::{NAMESPACE_NAME_LABEL, discovery::DiscoveredResource};

/// A set of namespaces.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Every namespace.
    AllNamespaces,
    /// The namespaces whose labels satisfy the requirement.
    Matching(LabelRequirement),
}

/// One requirement on a namespace's labels. Unlike a whole selector, it can be negated.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LabelRequirement {
    pub key: String,
    /// If empty, the label may have any value.
    pub values: BTreeSet<String>,
    pub is_negated: bool,
}

impl Scope {
    /// Returns scopes whose union contains every namespace that `spec` matches. `spec` must have
    /// compiled, so that only its `In` and `NotIn` requirements have values.
    pub fn from_policy(spec: &ClusterPolicySpec) -> BTreeSet<Self> {
        let requirements = spec.rules.iter().flat_map(|rule| extract_requirements(&rule.matches));
        requirements.map(|found| found.map_or(Self::AllNamespaces, Self::Matching)).collect()
    }

    /// Returns the scope to register for `discovered`, or `None` if the policy cannot match it. A
    /// webhook's selector passes all cluster-scoped objects, and checks only the new labels of a
    /// Namespace, whereas a policy also matches the old labels.
    pub fn for_resource(&self, discovered: &DiscoveredResource) -> Option<&Self> {
        let is_by_name = matches!(self, Self::Matching(requirement)
            if requirement.key == NAMESPACE_NAME_LABEL && !requirement.is_negated);
        match (discovered.is_namespaced, is_by_name) {
            (true, _) => Some(self),
            (false, true) => {
                (discovered.group.is_empty() && discovered.kind == "Namespace").then_some(self)
            }
            (false, false) => Some(&Self::AllNamespaces),
        }
    }
}

/// Returns one requirement for each alternative of `matches`. `None` stands for all namespaces.
fn extract_requirements(matches: &Match) -> Vec<Option<LabelRequirement>> {
    let from_filter = |filter: &ResourceFilter| find_requirement(filter.resources.as_ref()?);
    if !matches.any.is_empty() {
        return matches.any.iter().map(from_filter).collect();
    }
    let from_all = matches.all.iter().find_map(from_filter);
    vec![from_all.or_else(|| find_requirement(matches.resources.as_ref()?))]
}

/// Returns the first requirement that is valid in a label selector, which excludes wildcards.
fn find_requirement(resources: &Resources) -> Option<LabelRequirement> {
    let names = Some(&resources.namespaces).filter(|names| !names.is_empty());
    let selector = resources.namespace_selector.iter();
    let labels = selector.clone().flat_map(|selector| &selector.match_labels);
    let expressions = selector.flat_map(|selector| &selector.match_expressions).map(|expression| {
        use SelectorOperator::{DoesNotExist, NotIn};
        let is_negated = matches!(expression.operator, NotIn | DoesNotExist);
        LabelRequirement::new(&expression.key, &expression.values, is_negated)
    });
    (names.map(|names| LabelRequirement::from_namespace_names(names)).into_iter())
        .chain(labels.map(|(key, value)| LabelRequirement::new(key, [value], false)))
        .chain(expressions)
        .find(LabelRequirement::is_valid)
}

impl LabelRequirement {
    fn new<'a>(key: &str, values: impl IntoIterator<Item = &'a String>, is_negated: bool) -> Self {
        Self { key: key.to_owned(), values: values.into_iter().cloned().collect(), is_negated }
    }

    pub fn from_namespace_names(names: &[String]) -> Self {
        Self::new(NAMESPACE_NAME_LABEL, names, false)
    }

    pub fn to_negated(&self) -> Self {
        Self { is_negated: !self.is_negated, ..self.clone() }
    }

    /// Merges `other` into `self` if one requirement can express their union, and returns whether
    /// it did.
    pub fn try_merge(&mut self, other: &Self) -> bool {
        let is_value_list =
            |requirement: &Self| !requirement.is_negated && !requirement.values.is_empty();
        let is_mergeable =
            self == other || (self.key == other.key && is_value_list(self) && is_value_list(other));
        if is_mergeable {
            self.values.extend(other.values.iter().cloned());
        }
        is_mergeable
    }

    /// Whether the API server accepts this requirement. One invalid requirement would prevent the
    /// registration of every policy.
    fn is_valid(&self) -> bool {
        let is_valid_token = |text: &str, is_inner_char: fn(char) -> bool| {
            let is_edge_char = |character: char| character.is_ascii_alphanumeric();
            text.len() <= 63
                && text.starts_with(is_edge_char)
                && text.ends_with(is_edge_char)
                && text.chars().all(is_inner_char)
        };
        let is_label_value = |text: &str| {
            is_valid_token(text, |inner| inner.is_ascii_alphanumeric() || "-_.".contains(inner))
        };
        let is_dns_label =
            |text| is_valid_token(text, |inner| matches!(inner, 'a'..='z' | '0'..='9' | '-'));
        let (domain, name) = self.key.split_once('/').unwrap_or(("a", &self.key));
        (domain.len() <= 253 && domain.split('.').all(is_dns_label))
            && is_label_value(name)
            && self.values.iter().all(|value| value.is_empty() || is_label_value(value))
    }
}

impl From<&LabelRequirement> for LabelSelectorRequirement {
    fn from(LabelRequirement { key, values, is_negated }: &LabelRequirement) -> Self {
        let operator = match (values.is_empty(), is_negated) {
            (false, false) => "In",
            (false, true) => "NotIn",
            (true, false) => "Exists",
            (true, true) => "DoesNotExist",
        };
        let values = (!values.is_empty()).then(|| values.iter().cloned().collect());
        Self { key: key.clone(), operator: operator.to_owned(), values }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn format_requirements(matches: Value) -> Vec<String> {
        let format_requirement = |requirement: Option<LabelRequirement>| match requirement
            .as_ref()
            .map(LabelSelectorRequirement::from)
        {
            Some(expression) => {
                format!(
                    "{} {} {}",
                    expression.key,
                    expression.operator,
                    expression.values.unwrap_or_default().join(",")
                )
            }
            None => "all namespaces".to_owned(),
        };
        extract_requirements(&serde_json::from_value(matches).unwrap())
            .into_iter()
            .map(format_requirement)
            .collect()
    }

    #[test]
    fn each_alternative_uses_its_first_requirement_without_wildcards() {
        let absent = json!({"matchExpressions": [{"key": "free", "operator": "DoesNotExist"}]});
        let filters = json!([
            {"resources": {"kinds": ["Pod"]}},
            {"resources": {"namespaces": ["b", "a"]}},
            {"resources": {"namespaces": ["a", "b-*"], "namespaceSelector": absent}},
        ]);
        let names = "kubernetes.io/metadata.name In a,b";
        assert_eq!(
            format_requirements(json!({"any": filters})),
            ["all namespaces", names, "free DoesNotExist "]
        );
        assert_eq!(format_requirements(json!({"all": filters})), [names]);
    }

    #[test]
    fn invalid_label_requirement_matches_all_namespaces() {
        let long = "x".repeat(64);
        for (key, value) in [
            ("a", "b*"),
            ("a?", "b"),
            ("a", "b c"),
            ("A/b", "c"),
            ("a/b/c", "d"),
            ("a", &long),
            ("", "b"),
        ] {
            let selector = json!({"matchLabels": {key: value}});
            assert_eq!(
                format_requirements(json!({"resources": {"namespaceSelector": selector}})),
                ["all namespaces"]
            );
        }
        let selector = json!({"matchLabels": {"example.com/a_b": "C.d"}});
        assert_eq!(
            format_requirements(json!({"resources": {"namespaceSelector": selector}})),
            ["example.com/a_b In C.d"]
        );
    }
}
