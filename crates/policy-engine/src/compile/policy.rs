//! Validates and compiles a ClusterPolicy.

use std::collections::BTreeSet;

use hyper::Uri;
use palisade_api::{
    InvalidField,
    gate::{ClusterPolicySpec, FailureAction, FailurePolicy, Method, Operation},
    parse_spec,
};
use palisade_net::egress::{AllowedHost, Service};
use serde_json::Value;

use super::{
    context::{Entry, Source},
    rule::{Rule, Slot},
};
use crate::{
    field::{InField, compile_each, ensure},
    matching::Kind,
    request::Workload,
};

const MAX_RULE_COUNT: usize = 256;
const MAX_NAME_BYTES: usize = 253;
const MAX_BYTES: usize = 512 << 10;
const MAX_DEPTH: usize = 40;

/// The annotation that lists the workload kinds whose pod templates a Pod rule evaluates, or
/// `none`.
const WORKLOADS_ANNOTATION: &str = "pod-policies.kyverno.io/autogen-controllers";

/// A validated, compiled ClusterPolicy.
pub struct Policy {
    name: String,
    failure_policy: FailurePolicy,
    /// The Services that the policy calls. Their namespaces are exempt from the policy, so that
    /// their pods can start.
    pub(crate) services: BTreeSet<Service>,
    pub(crate) rules: Vec<Rule>,
}

impl Policy {
    /// Compiles a ClusterPolicy object. All validation happens here.
    ///
    /// A host in `allowed_hosts` is not treated as a Service, even if it has the form
    /// `name.namespace`, as `vendor.io` does.
    pub fn compile(policy: &Value, allowed_hosts: &[AllowedHost]) -> Result<Self, InvalidField> {
        let name = policy["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        ensure(!name.is_empty(), "a name is required").in_field("metadata.name")?;
        let is_within_limits =
            estimate_size(&policy["spec"], 0).is_some_and(|bytes| bytes <= MAX_BYTES);
        let message =
            format!("the spec exceeds {} KiB, or {MAX_DEPTH} levels of nesting", MAX_BYTES >> 10);
        ensure(is_within_limits, message).in_field("spec")?;
        let spec: ClusterPolicySpec = parse_spec(&policy["spec"]).map_err(add_quoting_hint)?;
        let message = "stored objects are not scanned; set background to false, or omit it";
        ensure(spec.background != Some(true), message).in_field("spec.background")?;
        let message = format!("expected 1 to {MAX_RULE_COUNT} rules");
        ensure((1..=MAX_RULE_COUNT).contains(&spec.rules.len()), message).in_field("spec.rules")?;

        let annotation = policy["metadata"]["annotations"][WORKLOADS_ANNOTATION].as_str();
        let is_listed = |kind| {
            annotation.is_none_or(|kinds| {
                kinds.split(',').any(|entry| [kind, "all"].contains(&entry.trim()))
            })
        };
        let workloads: Vec<_> =
            Workload::ALL.into_iter().filter(|workload| is_listed(workload.kind)).collect();
        let mut names = BTreeSet::new();
        let rules = compile_each(&spec.rules, "spec.rules", |rule| {
            let is_valid_name = (1..=MAX_NAME_BYTES).contains(&rule.name.len())
                && !rule.name.contains(char::is_control);
            let message = format!(
                "expected a unique name of 1 to {MAX_NAME_BYTES} bytes without control characters"
            );
            ensure(is_valid_name && names.insert(rule.name.clone()), message).in_field("name")?;
            Rule::compile(rule, spec.validation_failure_action.unwrap_or_default(), &workloads)
        })?;

        let failure_policy = spec.failure_policy.unwrap_or_default();
        let policy = Self { name, failure_policy, services: BTreeSet::new(), rules };
        let services = policy.iter_service_urls().filter_map(|(_, url)| {
            let host = url.host()?.trim_end_matches('.').to_ascii_lowercase();
            Service::from_host(&host)
                .filter(|_| !allowed_hosts.iter().any(|allowed| allowed.matches_name(&host)))
        });
        Ok(Self { services: services.collect(), ..policy })
    }

    /// The policy's `metadata.name`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether an evaluation error denies the request or is ignored.
    pub fn failure_policy(&self) -> FailurePolicy {
        self.failure_policy
    }

    /// Whether any rule has the action `Enforce`.
    fn can_deny(&self) -> bool {
        self.rules.iter().any(|rule| rule.action == FailureAction::Enforce)
    }

    /// Whether the API server denies the policy's requests while the gate is down.
    pub fn fails_closed(&self) -> bool {
        self.can_deny() && self.failure_policy == FailurePolicy::Fail
    }

    /// Returns the kinds and operations that the policy can match, including workloads with pod
    /// templates.
    pub fn get_request_kinds(&self) -> Vec<(Kind, Operation)> {
        let matchers = self.rules.iter().map(|rule| &rule.matcher);
        let kinds = matchers.flat_map(|matcher| {
            matcher.clauses.iter().flat_map(|clause| matcher.get_request_kinds(clause))
        });
        kinds.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Yields the field path and the origin (scheme, host and port) of each service URL.
    pub fn iter_service_urls(&self) -> impl Iterator<Item = (String, &Uri)> {
        self.iter_context_entries().filter_map(|(rule_index, field, entry)| {
            let Source::Call(call) = &entry.source else { return None };
            let field = format!("spec.rules[{rule_index}].{field}.apiCall.service.url");
            Some((field, call.url.origin.as_ref()?))
        })
    }

    /// Returns the method and path of each request to the API server whose path has no expression.
    pub fn get_literal_api_requests(&self) -> impl Iterator<Item = (Method, String)> {
        self.iter_context_entries().filter_map(|(.., entry)| entry.get_literal_api_request())
    }

    /// Yields each entry, preceded by the index of its rule and its path in that rule.
    fn iter_context_entries(&self) -> impl Iterator<Item = (usize, &String, &Entry)> {
        self.rules.iter().enumerate().flat_map(|(rule_index, rule)| {
            rule.slots.iter().filter_map(move |slot| match slot {
                Slot::Entry { entry, field, .. } => Some((rule_index, field, &**entry)),
                _ => None,
            })
        })
    }
}

/// Returns the approximate size of `value` as JSON, or `None` if its depth exceeds [`MAX_DEPTH`].
fn estimate_size(value: &Value, depth: usize) -> Option<usize> {
    let estimate_child = |value| (depth < MAX_DEPTH).then(|| estimate_size(value, depth + 1))?;
    let content = match value {
        Value::Array(items) => items.iter().map(estimate_child).sum::<Option<_>>()?,
        Value::Object(members) => members
            .iter()
            .map(|(key, member)| Some(key.len() + estimate_child(member)?))
            .sum::<Option<_>>()?,
        other => other.as_str().map_or(0, str::len),
    };
    Some(content + 3)
}

/// YAML reads an unquoted `{{ cert }}` as a map.
fn add_quoting_hint(mut error: InvalidField) -> InvalidField {
    if error.is_map_instead_of_string() {
        error.message += "; if the value starts with {{, put it in quotes";
    }
    error
}
