//! Detects an allow-list that matches every program.

/// Whether a prefix in an allow-list's `allowed_prefixes` or `mutable` is the root directory, in any
/// spelling that needs no symlink to resolve.
pub fn has_root_prefix(allowed_prefixes: &[String], mutable: &[String]) -> bool {
    let mutable_prefixes = mutable.iter().filter(|entry| entry.ends_with('/'));
    allowed_prefixes.iter().chain(mutable_prefixes).any(|prefix| is_root_directory(prefix))
}

fn is_root_directory(path: &str) -> bool {
    let depth = path.split('/').fold(0_usize, |depth, component| match component {
        "" | "." => depth,
        ".." => depth.saturating_sub(1),
        _ => depth + 1,
    });
    depth == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detects_root_prefix_in_any_spelling() {
        for (entry, is_root) in [
            ("/", true),
            ("//", true),
            ("/./", true),
            ("/../", true),
            ("/usr/../", true),
            ("/usr/", false),
            ("/../usr/", false),
            ("/usr/lib/../", false),
            ("/.../", false),
        ] {
            let entries = ["/opt/".to_owned(), entry.to_owned()];
            let actual = [has_root_prefix(&entries, &[]), has_root_prefix(&[], &entries)];
            assert_eq!(actual, [is_root; 2], "{entry}");
        }
    }

    #[test]
    fn mutable_entry_without_trailing_slash_is_not_a_prefix() {
        assert!(!has_root_prefix(&[], &["/.".into()]));
    }
}
