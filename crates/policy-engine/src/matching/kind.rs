//! The entries of `kinds`.

use crate::request::{Review, Workload};

/// A parsed entry of `kinds`. A `group`, `version` or `kind` of `None` matches any value, and a
/// `subresource` of `None` matches the object itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    /// The API group, which is empty for the core group.
    pub group: Option<String>,
    /// The API version, such as `v1`.
    pub version: Option<String>,
    /// The kind, such as `Pod`.
    pub kind: Option<String>,
    /// A name such as `exec`, or `*`.
    pub subresource: Option<String>,
}

/// `kubectl debug` adds a container to a pod through this subresource.
pub const EPHEMERAL_CONTAINERS: &str = "ephemeralcontainers";

/// An entry of `kinds` that cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a kind; expected a value such as Pod, apps/v1/Deployment, Pod/exec or *")]
pub struct InvalidKindError(String);

impl Kind {
    pub(crate) fn parse(text: &str) -> Result<Self, InvalidKindError> {
        let mut parts: Vec<_> = text.split('/').collect();
        parts.pop().into_iter().for_each(|last| parts.extend(last.split('.')));
        let is_version = |part: &str| matches!(part.as_bytes(), [b'v', b'0'..=b'9', ..]);
        let is_kind = |part: &str| {
            part == "*"
                || part.starts_with(char::is_uppercase) && part.chars().all(char::is_alphanumeric)
        };
        let (group, version, kind, subresource) = match parts[..] {
            [kind] => ("*", "*", kind, None),
            ["*", "*"] => ("*", "*", "*", Some("*")),
            [version, kind] if is_version(version) || version == "*" && is_kind(kind) => {
                ("*", version, kind, None)
            }
            [kind, subresource] => ("*", "*", kind, Some(subresource)),
            [version, kind, subresource] if is_version(version) => {
                ("*", version, kind, Some(subresource))
            }
            [group, version, kind] => (group, version, kind, None),
            [group, version, kind, subresource] => (group, version, kind, Some(subresource)),
            _ => ("", "", "", None),
        };
        let is_lowercase_or_any = |part: &str| {
            part == "*" || !part.contains(['*', '?']) && !part.contains(char::is_uppercase)
        };
        if !(is_kind(kind)
            && is_lowercase_or_any(group)
            && (version == "*" || is_version(version))
            && is_lowercase_or_any(version)
            && subresource.is_none_or(|name| is_lowercase_or_any(name) && !name.is_empty()))
        {
            return Err(InvalidKindError(text.to_owned()));
        }
        let [group, version, kind] =
            [group, version, kind].map(|part| (part != "*").then(|| part.to_owned()));
        Ok(Self { group, version, kind, subresource: subresource.map(str::to_owned) })
    }

    pub(crate) fn from_workload(workload: Workload) -> Self {
        let (group, kind) = (Some(workload.group.to_owned()), Some(workload.kind.to_owned()));
        Self { group, version: None, kind, subresource: None }
    }

    pub(crate) fn is_pod(&self) -> bool {
        self.kind.as_deref() == Some("Pod")
            && self.subresource.is_none()
            && self.matches_gvk("", "v1", "Pod")
    }

    pub(crate) fn covers(&self, workload: Workload) -> bool {
        self.subresource.is_none() && self.matches_gvk(workload.group, "v1", workload.kind)
    }

    pub(crate) fn matches(&self, review: &Review) -> bool {
        let requested = &review.kind;
        match (self.subresource.as_deref(), &*review.subresource) {
            (None | Some("*"), "") | (None, EPHEMERAL_CONTAINERS) => {
                self.matches_gvk(&requested.group, &requested.version, &requested.kind)
            }
            (Some(expected), subresource) if expected == "*" || expected == subresource => {
                let parent = review.parse_resource();
                let mut kinds = review.parent_kind.as_deref().into_iter().chain([&*requested.kind]);
                kinds.any(|kind| self.matches_gvk(&parent.group, &parent.version, kind))
            }
            _ => false,
        }
    }

    /// Whether the entry matches this group, version and kind. The subresource is ignored.
    pub fn matches_gvk(&self, group: &str, version: &str, kind: &str) -> bool {
        let parts = [(&self.kind, kind), (&self.group, group), (&self.version, version)];
        parts
            .into_iter()
            .all(|(expected, actual)| expected.as_deref().is_none_or(|expected| expected == actual))
    }
}
