//! Computes a WorkloadPolicy's `EntriesFound` condition.

use palisade_api::WorkloadPolicyStatus;

use super::{enforcement::Failure, policy::Policy};

/// The maximum number of defective entries that the condition's message names.
const MAX_NAMED_ENTRY_COUNT: usize = 10;

/// Returns the condition's reason and message if an entry of `policy` matches no program.
pub fn check_entries(policy: &Policy, status: &WorkloadPolicyStatus) -> Option<Failure> {
    let defects = policy.defective_entries.iter();
    let sentences: Vec<_> = defects
        .filter(|(container, entry)| entry.applies_to(container, status))
        .take(MAX_NAMED_ENTRY_COUNT)
        .map(|(container, entry)| format!("In container {container}, the entry {entry}."))
        .collect();
    if !sentences.is_empty() {
        return Some(("UnmatchableEntries", sentences.join(" ")));
    }
    let (container, entries) = status.missing_entries.first_key_value()?;
    let message = format!(
        "{:?} matches no program in container {container}: the path does not exist, is a \
         directory, or exceeds the depth limit. See status.missingEntries for all such entries.",
        entries.first()?
    );
    Some(("MissingEntries", message))
}
