//! Partitions the namespaces among webhooks, for one operation on one resource.
//!
//! The gate evaluates a review against all policies, so each request must be sent once: fail-closed
//! if a fail-closed policy may match it, and otherwise fail-open if any policy may.

use super::scope::{LabelRequirement, Scope};

/// With more requirements than this, one webhook covers every namespace.
const MAX_REQUIREMENTS: usize = 8;

#[derive(Default)]
pub struct Partitioner {
    fail_closed: ScopeUnion,
    fail_open: ScopeUnion,
}

#[derive(Default)]
struct ScopeUnion {
    matches_all: bool,
    requirements: Vec<LabelRequirement>,
}

/// The namespaces that satisfy all of `requirements`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub fails_closed: bool,
    pub requirements: Vec<LabelRequirement>,
}

impl Partitioner {
    pub fn add(&mut self, scope: &Scope, fails_closed: bool) {
        let union = if fails_closed { &mut self.fail_closed } else { &mut self.fail_open };
        let requirements = &mut union.requirements;
        match scope {
            Scope::Matching(new) if requirements.iter_mut().any(|old| old.try_merge(new)) => {}
            Scope::Matching(new) if requirements.len() < MAX_REQUIREMENTS => {
                requirements.push(new.clone())
            }
            _ => union.matches_all = true,
        }
    }

    /// Returns disjoint partitions: each excludes the namespaces of the preceding ones.
    pub fn build_partitions(&self) -> Vec<Partition> {
        let (mut partitions, mut exclusions) = (Vec::new(), Vec::new());
        for (union, fails_closed) in [(&self.fail_closed, true), (&self.fail_open, false)] {
            if union.matches_all {
                partitions.push(Partition { fails_closed, requirements: exclusions });
                break;
            }
            for requirement in &union.requirements {
                let requirements = exclusions.iter().chain([requirement]).cloned().collect();
                partitions.push(Partition { fails_closed, requirements });
                exclusions.push(requirement.to_negated());
            }
        }
        partitions
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection, prelude::*, test_runner::RngSeed};

    use super::*;

    fn matches_labels(requirement: &LabelRequirement, labels: &BTreeMap<String, String>) -> bool {
        let value = labels.get(&requirement.key);
        value.is_some_and(|value| {
            requirement.values.is_empty() || requirement.values.contains(value)
        }) != requirement.is_negated
    }

    fn generate_scope() -> impl Strategy<Value = Scope> {
        let requirement = ("[a-c]", collection::btree_set("[x-z]", 0..3), any::<bool>());
        let requirement = requirement.prop_map(|(key, values, is_negated)| LabelRequirement {
            key,
            values,
            is_negated,
        });
        prop_oneof![1 => Just(Scope::AllNamespaces), 9 => requirement.prop_map(Scope::Matching)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn request_matches_one_webhook_with_the_required_failure_policy(
            policies in collection::vec((generate_scope(), any::<bool>()), 0..24),
            labels in collection::btree_map("[a-c]", "[x-z]", 0..3),
        ) {
            let mut partitioner = Partitioner::default();
            policies.iter().for_each(|(scope, fails_closed)| partitioner.add(scope, *fails_closed));
            let matching = policies.iter().filter(|(scope, _)| match scope {
                Scope::AllNamespaces => true,
                Scope::Matching(requirement) => matches_labels(requirement, &labels),
            });
            let expected = matching.map(|(_, fails_closed)| *fails_closed).max();
            let mut partitions = partitioner.build_partitions();
            partitions.retain(|partition| partition.requirements.iter().all(|requirement| matches_labels(requirement, &labels)));
            let actual = partitions.first().map(|partition| partition.fails_closed);
            prop_assert!(partitions.len() <= 1 && actual >= expected);
            prop_assert!(actual == expected || policies.len() > MAX_REQUIREMENTS);
        }
    }
}
