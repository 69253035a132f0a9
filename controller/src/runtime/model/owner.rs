//! Workloads and other owners of pods.

use std::sync::Arc;

use k8s_openapi::{
    api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::core::{ApiResource, GroupVersionKind, ObjectMeta};
use palisade_api::{derive_proposal_name, names::POLICY_LABEL, owner_chain};
use serde::Deserialize;

use super::{Key, Name, Uid, get_label, get_required_field};

/// The target of an ownerReference. `key.namespace` is the namespace of the dependent object.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OwnerRef {
    pub api_version: Name,
    pub kind: Name,
    pub key: Key,
    pub uid: Uid,
}

/// The cached form of an owner of pods.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnerInfo {
    pub reference: Arc<OwnerRef>,
    pub parent: Option<Arc<OwnerRef>>,
    /// The policy that binds the pods under this owner.
    pub label: Option<Name>,
    /// The policy label in the owner's pod template, which its pods carry themselves.
    pub template_label: Option<Name>,
}

/// The templates in the spec of a built-in workload.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WorkloadSpec {
    template: Template,
    job_template: Option<Box<JobTemplate>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: ObjectMeta,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct JobTemplate {
    metadata: ObjectMeta,
    spec: WorkloadSpec,
}

impl OwnerRef {
    /// Returns a reference to the object that has this `metadata`.
    pub fn from_metadata(api_version: &str, kind: &str, metadata: &ObjectMeta) -> Arc<Self> {
        let (key, uid) = (Key::from_metadata(metadata), get_required_field(&metadata.uid));
        Arc::new(Self { api_version: api_version.into(), kind: kind.into(), key, uid })
    }

    /// Returns the next owner in the chain of the object that has this `metadata`.
    pub fn from_parent(metadata: &ObjectMeta) -> Option<Arc<Self>> {
        let owner = owner_chain::select_parent(metadata.owner_references.as_deref()?)?;
        let namespace = get_required_field(&metadata.namespace);
        Some(Arc::new(Self {
            api_version: owner.api_version.as_str().into(),
            kind: owner.kind.as_str().into(),
            key: Key { namespace, name: owner.name.as_str().into() },
            uid: owner.uid.as_str().into(),
        }))
    }

    /// Returns the group, version and kind of the owner.
    pub fn to_gvk(&self) -> GroupVersionKind {
        owner_chain::parse_gvk(&self.api_version, &self.kind)
    }

    /// Returns the name of this workload's proposal.
    pub fn get_proposal_name(&self) -> Name {
        derive_proposal_name(&self.to_gvk(), &self.key.name).into()
    }

    /// Converts the reference to the involved object of an Event.
    pub fn to_object_reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some(self.api_version.to_string()),
            kind: Some(self.kind.to_string()),
            namespace: Some(self.key.namespace.to_string()),
            name: Some(self.key.name.to_string()),
            uid: Some(self.uid.to_string()),
            ..ObjectReference::default()
        }
    }

    /// Sets neither `controller` nor `blockOwnerDeletion`, which would require RBAC permissions on
    /// the owner.
    pub fn to_owner_reference(&self) -> OwnerReference {
        OwnerReference {
            api_version: self.api_version.to_string(),
            kind: self.kind.to_string(),
            name: self.key.name.to_string(),
            uid: self.uid.to_string(),
            ..OwnerReference::default()
        }
    }
}

impl OwnerInfo {
    /// Extracts the parent and the policy labels. `spec` is empty for a metadata-only watch.
    pub fn from_object(
        kind: &ApiResource,
        metadata: &ObjectMeta,
        spec: &WorkloadSpec,
    ) -> (Uid, Self) {
        let reference = OwnerRef::from_metadata(&kind.api_version, &kind.kind, metadata);
        let parent = OwnerRef::from_parent(metadata);
        let is_template_copy = parent
            .as_ref()
            .is_some_and(|parent| owner_chain::is_template_copy(&kind.kind, &parent.kind));
        let job = spec.job_template.as_deref();
        let own_label =
            get_label(metadata, POLICY_LABEL).or_else(|| get_label(&job?.metadata, POLICY_LABEL));
        let template = &job.map_or(spec, |job| &job.spec).template;
        let info = Self {
            reference,
            parent,
            label: own_label.filter(|_| !is_template_copy),
            template_label: get_label(&template.metadata, POLICY_LABEL)
                .filter(|_| !is_template_copy),
        };
        (info.reference.uid.clone(), info)
    }

    /// Returns the policy that this owner's labels bind a new pod to.
    pub fn get_new_pod_policy(&self) -> Option<&Name> {
        self.template_label.as_ref().or(self.label.as_ref())
    }

    /// Returns the keys of the policies in `label` and `template_label`.
    pub fn iter_policy_keys(&self) -> impl Iterator<Item = Key> {
        self.label.iter().chain(&self.template_label).map(|name| self.reference.key.with_name(name))
    }
}
