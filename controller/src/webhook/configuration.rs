//! Updates a component's ValidatingWebhookConfiguration.

use anyhow::{Context, Result};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::{Api, Client, api::PostParams};

/// Reads the configuration `name`, applies `edit`, and writes the result if it differs.
///
/// A concurrent write causes a conflict error, which the caller may retry.
pub async fn update_configuration<T>(
    client: &Client,
    name: &str,
    edit: impl FnOnce(&mut ValidatingWebhookConfiguration) -> Result<T>,
) -> Result<T> {
    let api = Api::<ValidatingWebhookConfiguration>::all(client.clone());
    let update = async {
        let stored = api.get(name).await?;
        let mut desired = stored.clone();
        let output = edit(&mut desired)?;
        if desired != stored {
            api.replace(name, &PostParams::default(), &desired).await?;
        }
        anyhow::Ok(output)
    };
    update.await.with_context(|| format!("ValidatingWebhookConfiguration {name}"))
}
