//! Converts a request for a workload to a request for its pod template.

use std::ops::Deref;

use palisade_api::workload_kinds::{self, WorkloadKind, find_kind};
pub use palisade_api::workload_kinds::{JOB_TEMPLATE, TEMPLATE};

use super::{GroupVersionKind, lazy_json::LazyJson};

/// A built-in workload kind, whose requests can be evaluated as requests for its pod template.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Workload(&'static WorkloadKind);

/// Returns the path to the pod in an object of this kind: empty for a Pod, and otherwise that of
/// its template.
pub fn find_pod_path(group: &str, kind: &str) -> Option<&'static [&'static str]> {
    match (group, kind) {
        ("", "Pod") => Some(&[]),
        _ => find_kind(group, kind).map(|workload| workload.template),
    }
}

impl Deref for Workload {
    type Target = WorkloadKind;

    fn deref(&self) -> &WorkloadKind {
        self.0
    }
}

impl Workload {
    /// Every kind in [`workload_kinds::ALL`].
    pub const ALL: [Self; workload_kinds::ALL.len()] = {
        let mut all = [Self(&workload_kinds::ALL[0]); _];
        let mut index = 1;
        while index < all.len() {
            all[index] = Self(&workload_kinds::ALL[index]);
            index += 1;
        }
        all
    };

    /// Returns `None` if `kind` is not a built-in workload kind.
    pub fn from_kind(kind: &GroupVersionKind) -> Option<Self> {
        find_kind(&kind.group, &kind.kind).map(Self)
    }

    /// Returns `request` with each object's metadata and spec replaced by those of its pod
    /// template. Returns `None` if the template is unchanged, so that a violating workload can
    /// still be scaled down or cleaned up.
    pub fn to_pod_request<'a>(self, request: &LazyJson<'a>) -> Option<LazyJson<'a>> {
        let template = |object| request.get_raw(&[&[object], self.template].concat());
        if template("object") == template("oldObject") {
            return None;
        }
        let mut members = request.clone().into_members();
        for (key, value) in &mut members {
            if matches!(&**key, "object" | "oldObject")
                && let Some(pod) = self.extract_pod(value)
            {
                *value = pod;
            }
        }
        Some(LazyJson::Members(members))
    }

    fn extract_pod<'a>(self, workload: &LazyJson<'a>) -> Option<LazyJson<'a>> {
        let template = LazyJson::Members(workload.get_path(self.template)?.into_members());
        let workload = LazyJson::Members(workload.clone().into_members());
        let copy_member = |from: &LazyJson<'a>, path: &[&'static str]| {
            Some(((*path.last()?).into(), from.get_path(path)?))
        };
        let mut metadata =
            template.get_path(&["metadata"]).map_or_else(Vec::new, LazyJson::into_members);
        metadata.extend(
            ["name", "namespace"]
                .into_iter()
                .filter_map(|key| copy_member(&workload, &["metadata", key])),
        );
        let members = [
            copy_member(&workload, &["apiVersion"]),
            copy_member(&workload, &["kind"]),
            Some(("metadata".into(), LazyJson::Members(metadata))),
            copy_member(&template, &["spec"]),
        ];
        Some(LazyJson::Members(members.into_iter().flatten().collect()))
    }
}
