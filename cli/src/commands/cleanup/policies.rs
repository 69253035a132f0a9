//! Updates the policies that no controller manages any more.

use std::fmt::Debug;

use anyhow::{Context, Result};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use palisade_api::{
    ImagePolicy, WorkloadPolicy, enforced_reason,
    names::{IN_USE_FINALIZER, condition::ENFORCED},
};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::client::{Cluster, DryRun, WriteArgs, format_ref, send_patch};

/// Removes Palisade's finalizer from every ImagePolicy, and preserves other finalizers.
pub async fn remove_finalizers(cluster: &Cluster, write_args: &WriteArgs) -> Result<()> {
    let api = Api::<ImagePolicy>::all(cluster.client.clone());
    for image_policy in list_if_served(&api).await? {
        let mut finalizers = image_policy.finalizers().iter();
        let Some(index) = finalizers.position(|name| name == IN_USE_FINALIZER) else { continue };
        let (name, path) = (image_policy.name_any(), format!("/metadata/finalizers/{index}"));
        let patch = Patch::Json(serde_json::from_value(json!([
            {"op": "test", "path": path, "value": IN_USE_FINALIZER},
            {"op": "remove", "path": path},
        ]))?);
        let patched = send_patch(&api, &name, &patch, write_args).await;
        patched.with_context(|| format!("cannot remove the finalizer of ImagePolicy {name}"))?;
        write_args.print_result(format!("imagepolicy/{name} finalizer removed"));
    }
    Ok(())
}

/// Sets every WorkloadPolicy's Enforced condition to false, with the reason `Uninstalled`.
pub async fn mark_uninstalled(cluster: &Cluster, write_args: &WriteArgs) -> Result<()> {
    if write_args.dry_run == DryRun::Client {
        return Ok(());
    }
    for policy in list_if_served(&Api::<WorkloadPolicy>::all(cluster.client.clone())).await? {
        let mut conditions = policy.status.clone().unwrap_or_default().conditions;
        let enforced = conditions.iter_mut().find(|condition| condition.type_ == ENFORCED);
        let Some(enforced) =
            enforced.filter(|condition| condition.reason != enforced_reason::UNINSTALLED)
        else {
            continue;
        };
        if enforced.status != "False" {
            enforced.status = "False".into();
            enforced.last_transition_time = Time(Timestamp::now());
        }
        enforced.reason = enforced_reason::UNINSTALLED.into();
        enforced.message = "`kubectl palisade cleanup` has removed Palisade".into();
        let namespace = policy.namespace().unwrap_or_default();
        let api = Api::<WorkloadPolicy>::namespaced(cluster.client.clone(), &namespace);
        let params = PatchParams { dry_run: write_args.is_dry_run(), ..Default::default() };
        let patch = Patch::Merge(json!({"status": {"conditions": conditions}}));
        match api.patch_status(&policy.name_any(), &params, &patch).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => {}
            patched => drop(patched.with_context(|| {
                format!("cannot write the status of {} in {namespace}", format_ref(&policy))
            })?),
        }
    }
    Ok(())
}

/// Returns no objects if the CRD has been deleted.
async fn list_if_served<K>(api: &Api<K>) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    match api.list(&ListParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        listed => Ok(listed.with_context(|| format!("cannot list {}", K::plural(&())))?.items),
    }
}
