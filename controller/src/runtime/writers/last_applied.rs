//! Keeps the last-applied annotation of a WorkloadPolicy equal to the policy's spec.

use anyhow::Result;
use kube::{
    Api,
    api::{Patch, PatchParams},
    core::ApiResource,
};
use palisade_api::WorkloadPolicy;
use serde_json::json;

use super::Writers;
use crate::runtime::{
    last_applied::{LAST_APPLIED_ANNOTATION, plan_annotation},
    model::{JsonObject, Key},
};

/// `kubectl apply --server-side` takes over all fields of the annotation's manager, and removes
/// those that the file omits. A separate manager preserves the annotations that promotion sets.
const FIELD_MANAGER: &str = "palisade-last-applied";

impl Writers {
    /// Writes the annotation of the policy `key`, if it is out of date.
    pub(super) async fn write_last_applied(&self, key: &Key) -> Result<()> {
        let kind = ApiResource::erase::<WorkloadPolicy>(&());
        let api = Api::<JsonObject>::namespaced_with(self.client.clone(), &key.namespace, &kind);
        let Some(policy) = api.get_opt(&key.name).await? else { return Ok(()) };
        let Some(value) = plan_annotation(&policy.metadata, &policy.spec) else { return Ok(()) };
        let patch = json!({"metadata": {
            "annotations": {LAST_APPLIED_ANNOTATION: value},
            "resourceVersion": policy.metadata.resource_version,
        }});
        let params =
            PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
        match api.patch(&key.name, &params, &Patch::Merge(patch)).await {
            // The watch event of the concurrent write requests this task again, if necessary.
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            result => Ok(result.map(drop)?),
        }
    }
}
