//! The current redactor of one GitRepoConfig. An edit takes effect without waiting for a push.

use std::sync::Arc;

use anyhow::Context;
use palisade_audit_format::{RedactionConfig, Redactor};
use tokio::sync::watch;

/// The redactor for the newest known resource version of a GitRepoConfig, with that version. Clones
/// share the value.
#[derive(Clone, Default)]
pub struct CurrentRedactor(watch::Sender<Option<(u64, Arc<Redactor>)>>);

impl CurrentRedactor {
    /// Does nothing if a version at least as new is known: the watch can lag behind a direct read.
    pub fn update(&self, resource_version: u64, digest_key: &str, config: &RedactionConfig) {
        if self.0.borrow().as_ref().is_none_or(|(version, _)| *version < resource_version) {
            let redactor = Redactor::new(digest_key.as_bytes(), config).ok();
            self.0.send_replace(redactor.map(|redactor| (resource_version, redactor.into())));
        }
    }

    /// Fails if the digest key is too short, as the config was validated when it was parsed.
    pub fn get(&self) -> anyhow::Result<Arc<Redactor>> {
        let redactor = self.0.borrow().as_ref().map(|(_, redactor)| redactor.clone());
        redactor.context("the key `digest` of Secret palisade-audit-keys is too short")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn older_version_does_not_replace_newer_one() {
        let (current, key, config) =
            (CurrentRedactor::default(), "k".repeat(32), RedactionConfig::default());
        current.update(10, &key, &config);
        let newer = current.get().unwrap();
        current.update(9, &key, &config);
        assert!(Arc::ptr_eq(&newer, &current.get().unwrap()));
        current.update(11, &key, &config);
        assert!(!Arc::ptr_eq(&newer, &current.get().unwrap()));
    }
}
