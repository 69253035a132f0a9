//! A set of policies, indexed so that rules which cannot match a request are not visited.

use std::{collections::BTreeMap, sync::Arc};

use palisade_api::gate::{FailureAction, FailurePolicy, Operation};
use tokio::time::Instant;

use super::{
    executor::{MatchedRule, evaluate_rules},
    rule_index::RuleIndex,
    verdict::{Outcome, RuleResult, Verdict},
};
use crate::{
    call::ApiCallClient,
    compile::Policy,
    matching::{Candidate, Matcher},
    request::{LazyJson, Review, Variables, Workload},
};

/// The group and kind of requests that are never evaluated, because a cluster cannot recover if
/// they are denied.
pub const EXEMPT_KINDS: [(&str, &str); 3] = [
    ("coordination.k8s.io", "Lease"),
    ("authentication.k8s.io", "TokenReview"),
    ("security.rancher.io", "ClusterPolicy"),
];

/// An immutable set of compiled policies that evaluates admission requests.
pub struct Index {
    /// The policy and rule position for each rule ID, ordered by policy name.
    rules: Vec<(Arc<Policy>, usize)>,
    rule_index: RuleIndex,
    exempt_namespaces: Vec<String>,
    reads_namespace_labels: bool,
}

impl Index {
    /// Indexes `policies`. Requests in `exempt_namespaces` and in kube-system are not evaluated.
    pub fn new(
        policies: impl IntoIterator<Item = Arc<Policy>>,
        exempt_namespaces: &[String],
    ) -> Self {
        let mut policies: Vec<_> = policies.into_iter().collect();
        policies.sort_by(|left, right| left.name().cmp(right.name()));
        let matchers: Vec<_> =
            policies.iter().flat_map(|policy| &policy.rules).map(|rule| &rule.matcher).collect();
        let rules = policies
            .iter()
            .flat_map(|policy| (0..policy.rules.len()).map(|rule| (policy.clone(), rule)));
        Self {
            rules: rules.collect(),
            rule_index: RuleIndex::new(&matchers),
            exempt_namespaces: [exempt_namespaces, &["kube-system".to_owned()]].concat(),
            reads_namespace_labels: matchers.iter().any(|matcher| matcher.reads_namespace_labels()),
        }
    }

    /// Whether some rule has a namespaceSelector.
    pub fn reads_namespace_labels(&self) -> bool {
        self.reads_namespace_labels
    }

    /// Whether the labels of the request's namespace, other than its name, can determine which rules
    /// match. This method visits every rule.
    pub fn needs_namespace_labels(&self, review: &Review) -> bool {
        self.reads_namespace_labels
            && !review.namespace.is_empty()
            && !self.is_exempt(review)
            && !self.find_rules(review, &extract_pod_template(review), None).is_empty()
    }

    /// Evaluates the rules that match `review`. Calls that do not complete by `deadline` fail.
    pub async fn evaluate(
        &self,
        review: &Review<'_>,
        namespace_labels: &BTreeMap<String, String>,
        client: &impl ApiCallClient,
        deadline: Instant,
    ) -> Verdict<'_> {
        if self.is_exempt(review) {
            return Verdict { results: Vec::new(), is_exempt: true };
        }
        let template = extract_pod_template(review);
        let matched = self.find_rules(review, &template, Some(namespace_labels));

        let requests = [Some(&review.request), template.as_ref().map(|template| &template.1)];
        let mut variables = requests.map(|request| {
            let masks =
                request.iter().flat_map(|_| &matched).map(|matched| &matched.rule.field_mask);
            Variables::new(request.unwrap_or(&review.request), &review.user_info, masks.collect())
        });
        let outcomes = evaluate_rules(&matched, &mut variables, client, deadline).await;

        // Deletion of an object that predates a rule must be able to complete.
        let is_cleanup = review.operation == Operation::Update
            && outcomes.iter().any(|outcome| outcome.message().is_some())
            && review.only_removes_finalizers();
        let results = matched.iter().zip(outcomes).map(|(matched, outcome)| {
            let is_skipped = is_cleanup && !matched.rule.field_mask.includes("oldObject");
            build_result(matched, if is_skipped { Outcome::Skip } else { outcome })
        });
        Verdict { results: results.collect(), is_exempt: false }
    }

    fn is_exempt(&self, review: &Review) -> bool {
        EXEMPT_KINDS.contains(&(&review.kind.group, &review.kind.kind))
            || self.exempt_namespaces.iter().any(|namespace| *namespace == review.namespace)
            || review.user_info.groups().any(|group| group == "system:nodes")
    }

    /// Returns the rules that match or, without `namespace_labels`, those whose match depends on them.
    fn find_rules(
        &self,
        review: &Review,
        template: &Option<(Workload, LazyJson)>,
        namespace_labels: Option<&BTreeMap<String, String>>,
    ) -> Vec<MatchedRule<'_>> {
        let no_labels = BTreeMap::new();
        let labels = namespace_labels.unwrap_or(&no_labels);
        // An update also matches by its old object. Otherwise removing a label would bypass the
        // rule.
        let objects: &[_] = match review.operation {
            Operation::Create | Operation::Connect => &["object"],
            Operation::Update => &["object", "oldObject"],
            Operation::Delete => &["oldObject"],
        };
        let objects: Vec<_> =
            objects.iter().map(|member| Candidate::new(review, member, labels)).collect();
        let pod = template
            .as_ref()
            .map(|(workload, request)| (workload, objects[0].with_pod_template(request)));

        let (rule_ids, is_match): (_, fn(&Matcher, &Candidate) -> bool) = match namespace_labels {
            Some(_) => {
                let candidates = objects.iter().chain(pod.iter().map(|(_, pod)| pod));
                (self.rule_index.find(candidates), Matcher::matches)
            }
            None => ((0..self.rules.len()).collect(), Matcher::depends_on_namespace_labels),
        };
        let matched = rule_ids.into_iter().filter_map(|rule_id| {
            let (policy, position) = &self.rules[rule_id];
            let rule = &policy.rules[*position];
            let pod =
                pod.as_ref().filter(|(workload, _)| rule.matcher.workloads.contains(workload));
            let is_matched = match pod {
                Some((_, pod)) => is_match(&rule.matcher, pod),
                None => objects.iter().any(|object| is_match(&rule.matcher, object)),
            };
            let is_service_namespace =
                policy.services.iter().any(|service| service.namespace == review.namespace);
            let matched = MatchedRule { policy, rule, is_template: pod.is_some() };
            (is_matched && !is_service_namespace).then_some(matched)
        });
        matched.collect()
    }
}

/// The request for a workload, rewritten as a request for its pod. A deletion has no template to
/// evaluate, because the deletion of each pod is reviewed separately.
fn extract_pod_template<'a>(review: &Review<'a>) -> Option<(Workload, LazyJson<'a>)> {
    let writes_template = review.subresource.is_empty() && review.operation != Operation::Delete;
    let workload = Workload::from_kind(&review.kind).filter(|_| writes_template)?;
    Some((workload, workload.to_pod_request(&review.request)?))
}

fn build_result<'a>(matched: &MatchedRule<'a>, outcome: Outcome) -> RuleResult<'a> {
    let MatchedRule { policy, rule, .. } = *matched;
    let is_failure = match outcome {
        Outcome::Pass | Outcome::Skip => false,
        Outcome::Fail(_) => true,
        Outcome::Error(_) => policy.failure_policy() == FailurePolicy::Fail,
    };
    let denies = is_failure && rule.action == FailureAction::Enforce;
    RuleResult { policy: policy.name(), rule: &rule.name, action: rule.action, outcome, denies }
}
