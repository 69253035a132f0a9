//! Reconciles an ImagePolicy's finalizer and status.

use anyhow::Result;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use palisade_api::{ImagePolicy, names::IN_USE_FINALIZER};
use serde_json::json;

use super::Writers;
use crate::{k8s::status, runtime::model::Name};

impl Writers {
    /// Writes the finalizer and the status of the ImagePolicy `name`, if they are out of date.
    pub(super) async fn write_image_policy(&self, name: &Name) -> Result<()> {
        let api = Api::<ImagePolicy>::all(self.client.clone());
        let change = self.index.with_lock(|index| index.get_image_policy_change(name));
        if let Some(is_present) = change.finalizer {
            set_finalizer(&api, name, is_present).await?;
        }
        if let Some((uid, desired_status)) = change.status {
            status::replace_status(&api, name, &uid, desired_status).await?;
        }
        Ok(())
    }
}

/// Adds or removes Palisade's finalizer according to `is_present`, and preserves other finalizers.
pub async fn set_finalizer(api: &Api<ImagePolicy>, name: &str, is_present: bool) -> Result<()> {
    let Some(stored) = api.get_metadata_opt(name).await? else { return Ok(()) };
    let mut finalizers = stored.metadata.finalizers.unwrap_or_default();
    if finalizers.iter().any(|finalizer| finalizer == IN_USE_FINALIZER) == is_present {
        return Ok(());
    }
    finalizers.retain(|finalizer| finalizer != IN_USE_FINALIZER);
    finalizers.extend(is_present.then(|| IN_USE_FINALIZER.to_owned()));
    let resource_version = stored.metadata.resource_version;
    let patch =
        json!({"metadata": {"finalizers": finalizers, "resourceVersion": resource_version}});
    api.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(())
}
