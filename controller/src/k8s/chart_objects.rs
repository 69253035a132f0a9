//! Restores the Secrets and ConfigMaps that the chart creates empty and a component fills.

use std::fmt::Debug;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::{
    Api, Resource,
    api::{Patch, PatchParams},
    core::ObjectMeta,
};
use serde::{Serialize, de::DeserializeOwned};
use tracing::warn;

/// The prefix of the annotations by which Helm recognizes the objects of a release.
const HELM_ANNOTATION_PREFIX: &str = "meta.helm.sh/";

/// Reads the object `name`, and creates it empty if it has been deleted.
///
/// A restored object has the labels and Helm annotations of the ValidatingWebhookConfiguration
/// `component`, and is owned by it. The garbage collector therefore deletes an object that was
/// restored while the component was being removed.
pub async fn get_or_restore<K>(api: &Api<K>, name: &str, component: &str) -> Result<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + Default + Serialize + DeserializeOwned,
{
    if let Some(stored) = api.get_opt(name).await? {
        return Ok(stored);
    }
    let owners = Api::<ValidatingWebhookConfiguration>::all(api.clone().into_client());
    let owner = owners.get(component).await;
    let owner = owner.with_context(|| format!("ValidatingWebhookConfiguration {component}"))?;
    ensure!(owner.metadata.deletion_timestamp.is_none(), "Palisade is being uninstalled");
    let owner_references = Some(Vec::from_iter(owner.owner_ref(&())));
    let ObjectMeta { labels, mut annotations, .. } = owner.metadata;
    annotations.get_or_insert_default().retain(|key, _| key.starts_with(HELM_ANNOTATION_PREFIX));
    let mut object = K::default();
    *object.meta_mut() = ObjectMeta {
        name: Some(name.to_owned()),
        labels,
        annotations,
        owner_references,
        ..ObjectMeta::default()
    };
    // RBAC can restrict a server-side apply to one name, unlike a create request.
    let restored = api.patch(name, &PatchParams::apply(component), &Patch::Apply(object)).await?;
    warn!("restored the deleted {} {name}", K::kind(&()));
    Ok(restored)
}
