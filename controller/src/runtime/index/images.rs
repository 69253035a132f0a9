//! Tracks which policies refer to each ImagePolicy, and compares container images with it.

use palisade_api::{Image, ImagePolicyStatus};

use super::{Index, MAX_STATUS_LIST_LEN, Task};
use crate::runtime::model::{ImagePolicyInfo, Name, Uid};

/// The writes that an ImagePolicy needs.
#[derive(Debug, Default, PartialEq)]
pub struct ImagePolicyChange {
    /// Whether to add the finalizer or to remove it.
    pub finalizer: Option<bool>,
    pub status: Option<(Uid, ImagePolicyStatus)>,
}

impl Index {
    /// Inserts or removes an ImagePolicy, and recompiles the policies that refer to it.
    pub fn set_image_policy(&mut self, name: Name, info: Option<ImagePolicyInfo>) {
        if self.policies.set_image_policy(&name, info) {
            let users = self.policies.by_image().get_cloned(&name);
            users.iter().for_each(|key| self.compile_policy(key));
        }
        self.tasks.push(Task::ImagePolicy(name));
    }

    /// Compares the ImagePolicy's stored finalizer and status with the desired ones.
    pub fn get_image_policy_change(&self, name: &Name) -> ImagePolicyChange {
        let Some(info) = self.policies.get_image_policy(name) else {
            return ImagePolicyChange::default();
        };
        let iter_users = || self.policies.by_image().get(name);
        let status = ImagePolicyStatus {
            policies: iter_users().count().try_into().unwrap_or(u32::MAX),
            used_by: iter_users().take(MAX_STATUS_LIST_LEN).map(ToString::to_string).collect(),
        };
        let finalizer = match (info.is_deleting, info.has_finalizer) {
            (false, false) if !self.nodes.is_uninstalling(self.now) => Some(true),
            (true, true) if status.policies == 0 => Some(false),
            _ => None,
        };
        let status = (info.status.as_ref() != Some(&status)).then(|| (info.uid.clone(), status));
        ImagePolicyChange { finalizer, status }
    }
}

/// Whether the image `reference` from a pod spec can be `expected`. A component that `reference`
/// omits, such as the registry, is chosen by the container runtime and counts as a match.
pub fn matches_image(expected: &Image, reference: &str) -> bool {
    let Image { registry, repository, tag, digest } = Image::parse(reference);
    let tag = tag.or_else(|| digest.is_none().then(|| "latest".to_owned()));
    let expected = [&expected.registry, &expected.repository, &expected.tag, &expected.digest];
    expected.into_iter().zip([registry, repository, tag, digest]).all(|(expected, actual)| {
        expected.as_ref().zip(actual).is_none_or(|(expected, actual)| {
            expected.trim_start_matches("library/") == actual.trim_start_matches("library/")
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compares_only_components_present_in_both_images() {
        let expected = Image {
            registry: Some("images.test:5000".into()),
            repository: Some("library/otel".into()),
            tag: Some("v1".into()),
            digest: Some("sha256:aa".into()),
        };
        for matching in ["images.test:5000/library/otel:v1", "otel:v1", "otel@sha256:aa"] {
            assert!(matches_image(&expected, matching), "{matching}");
        }
        for mismatching in
            ["other.test/otel:v1", "images.test:5000/otel", "x/otel:v1", "otel@sha256:b"]
        {
            assert!(!matches_image(&expected, mismatching), "{mismatching}");
        }
    }
}
