//! Divides the kernel's entry table among policies and namespaces.
//!
//! No share is fixed in advance. A policy may grow only while the free entries stay above a
//! fraction of its own, so the largest policy is denied first, and leaves room for smaller ones.

/// The number of entries in the kernel's table.
pub const CAPACITY: usize = palisade_ebpf::MAX_ENTRIES as usize;

/// The maximum ratio of one policy's entries to the free entries.
const POLICY_RATIO: usize = 3;
/// The same for all policies of one namespace.
const NAMESPACE_RATIO: usize = 7;

/// The number of free entries that only a policy of up to `SMALL_POLICY_ENTRIES` may use.
const RESERVED_ENTRIES: usize = 8192;
const SMALL_POLICY_ENTRIES: usize = 1024;

/// The kernel entries of a node's containers, except for the container whose limit is computed.
#[derive(Clone, Copy, Debug, Default)]
pub struct TableUsage {
    pub node_count: usize,
    /// The entries in that container's namespace.
    pub namespace_count: usize,
    /// The entries of that container's policy.
    pub policy_count: usize,
    /// The entries of the largest rule set.
    pub largest_count: usize,
}

impl TableUsage {
    /// Adds another container's rule set of `entry_count` entries.
    pub fn add(&mut self, entry_count: usize, is_same_namespace: bool, is_same_policy: bool) {
        self.node_count += entry_count;
        self.namespace_count += if is_same_namespace { entry_count } else { 0 };
        self.policy_count += if is_same_policy { entry_count } else { 0 };
        self.largest_count = self.largest_count.max(entry_count);
    }

    /// Returns the maximum number of entries in the container's rule set.
    ///
    /// An edit stores the new rule set before it removes the old one. Room for a second copy of the
    /// largest rule set therefore never counts as free, so that a change of mode always fits.
    pub fn compute_entry_limit(&self) -> usize {
        let available = CAPACITY.saturating_sub(self.node_count);
        // With `limit` more entries, `available - limit - max(largest_count, limit)` are free.
        let solve_for_ratio = |ratio: usize, held_count: usize| {
            let budget = (ratio * available).saturating_sub(held_count);
            let unless_largest = budget.saturating_sub(ratio * self.largest_count) / (ratio + 1);
            unless_largest.min(budget / (2 * ratio + 1))
        };
        let unreserved = available.saturating_sub(RESERVED_ENTRIES);
        let unreserved_limit = unreserved.saturating_sub(self.largest_count).min(unreserved / 2);
        solve_for_ratio(POLICY_RATIO, self.policy_count)
            .min(solve_for_ratio(NAMESPACE_RATIO, self.namespace_count))
            .min(unreserved_limit.max(SMALL_POLICY_ENTRIES.saturating_sub(self.policy_count)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The namespace, the policy and the entry count of each admitted rule set.
    #[derive(Default)]
    struct Table(Vec<(u8, u8, usize)>);

    impl Table {
        fn try_admit(&mut self, namespace: u8, policy: u8, entry_count: usize) -> bool {
            let mut usage = TableUsage::default();
            for &(other_namespace, other_policy, count) in &self.0 {
                let is_same_namespace = other_namespace == namespace;
                usage.add(count, is_same_namespace, is_same_namespace && other_policy == policy);
            }
            let is_admitted = entry_count <= usage.compute_entry_limit();
            self.0.extend(is_admitted.then_some((namespace, policy, entry_count)));
            is_admitted
        }

        /// Admits rule sets until one is denied, and returns their number.
        fn fill(&mut self, namespace: u8, policy: u8, entry_count: usize) -> usize {
            (0..).take_while(|_| self.try_admit(namespace, policy, entry_count)).count()
        }
    }

    #[test]
    fn one_policy_leaves_room_for_others_in_any_namespace() {
        let mut table = Table::default();
        assert_eq!(table.fill(0, 0, 4096), 23);
        assert!(table.try_admit(0, 1, 4096) && table.try_admit(1, 0, 4096));
    }

    #[test]
    fn many_policies_of_one_namespace_leave_room_for_another_namespace() {
        let mut table = Table::default();
        let admitted_count =
            (0..=u8::MAX).filter(|policy| table.try_admit(0, *policy, 1000)).count();
        assert_eq!(admitted_count, 113);
        assert!(table.try_admit(1, 0, 4096));
    }

    #[test]
    fn large_policies_in_many_namespaces_leave_room_for_small_policies() {
        let mut table = Table::default();
        for namespace in 0..20 {
            table.fill(namespace, 0, 2000);
        }
        assert!((0..200).all(|policy| table.try_admit(20, policy, 30)));
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config(64))]

        #[test]
        fn largest_rule_set_can_always_be_replaced(
            requests in prop::collection::vec((0..8u8, 0..4u8, 0..17u32, 0..1000usize), 0..200),
        ) {
            let mut table = Table::default();
            for (namespace, policy, exponent, remainder) in requests {
                table.try_admit(namespace, policy, (1 << exponent) + remainder);
            }
            let iter_counts = || table.0.iter().map(|(_, _, entry_count)| *entry_count);
            prop_assert!(iter_counts().sum::<usize>() + iter_counts().max().unwrap_or(0) <= CAPACITY);
        }
    }
}
