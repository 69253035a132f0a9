//! Names that Palisade derives from other names.

use kube::core::{ApiResource, GroupVersionKind};
use ring::digest::{SHA256, digest};

/// The maximum length of a label value, which a derived name must also satisfy.
const MAX_LENGTH: usize = 63;
const HASH_BYTES: usize = 4;

/// Returns the name of a workload's proposal, which is also the name of the promoted policy:
/// `<plural>-<name>`, or its hashed form if that is not a valid name.
pub fn derive_proposal_name(kind: &GroupVersionKind, workload: &str) -> String {
    let name = format!("{}-{workload}", ApiResource::from_gvk(kind).plural);
    if is_valid_name(&name) { name } else { derive_hashed_name(&name) }
}

/// Truncates `name` to fit a label value, replaces every character but lowercase letters and digits
/// with a dash, and appends a hash of the full name.
pub fn derive_hashed_name(name: &str) -> String {
    let readable = name.chars().take(MAX_LENGTH - 2 * HASH_BYTES - 1);
    let readable: String =
        readable.map(|c| if is_lowercase_alphanumeric(c) { c } else { '-' }).collect();
    let hash = digest(&SHA256, name.as_bytes());
    let hash: String = hash.as_ref()[..HASH_BYTES].iter().map(|b| format!("{b:02x}")).collect();
    format!("{}-{hash}", readable.trim_end_matches('-')).trim_start_matches('-').to_owned()
}

fn is_lowercase_alphanumeric(character: char) -> bool {
    character.is_ascii_lowercase() || character.is_ascii_digit()
}

/// Whether `name` is valid both as an object name and as a label value.
fn is_valid_name(name: &str) -> bool {
    let is_valid_label = |label: &str| {
        label.starts_with(is_lowercase_alphanumeric)
            && label.ends_with(is_lowercase_alphanumeric)
            && label.chars().all(|c| is_lowercase_alphanumeric(c) || c == '-')
    };
    name.len() <= MAX_LENGTH && name.split('.').all(is_valid_label)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn derive_for_kind(kind: &str, name: &str) -> String {
        derive_proposal_name(&GroupVersionKind::gvk("apps", "v1", kind), name)
    }

    #[test]
    fn keeps_short_name_unhashed() {
        assert_eq!(derive_for_kind("StatefulSet", "pgsql"), "statefulsets-pgsql");
        assert_eq!(derive_for_kind("Proxy", "a.b"), "proxies-a.b");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn derives_valid_distinct_name_for_any_owner(kind in "\\PC{1,9}", name in "[a-z.-]{1,253}|\\PC*") {
            let proposal = derive_for_kind(&kind, &name);
            prop_assert!(is_valid_name(&proposal), "{proposal}");
            prop_assert_ne!(proposal, derive_for_kind(&kind, &format!("{name}x")));
        }
    }
}
