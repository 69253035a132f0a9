//! Denies a ClusterPolicy that does not compile or that calls a host that is not allowed.

use kube::core::{
    DynamicObject,
    admission::{AdmissionRequest, AdmissionResponse},
};
use palisade_api::InvalidField;
use palisade_net::egress::EgressPolicy;

use super::policy_store::CompiledPolicy;

pub fn validate_policy(
    egress_policy: &EgressPolicy,
    request: &AdmissionRequest<DynamicObject>,
) -> AdmissionResponse {
    let response = AdmissionResponse::from(request);
    match check_policy(egress_policy, request) {
        Ok(()) => response,
        Err(error) => response.deny(format!("ClusterPolicy {}: {error}", request.name)),
    }
}

fn check_policy(
    egress_policy: &EgressPolicy,
    request: &AdmissionRequest<DynamicObject>,
) -> Result<(), InvalidField> {
    let Some(object) = &request.object else { return Ok(()) };
    let CompiledPolicy { policy, .. } =
        CompiledPolicy::new(&object.metadata, &object.data["spec"], &egress_policy.allowed)?;
    for (field, url) in policy.iter_service_urls() {
        let host = url.host().unwrap_or_default().to_ascii_lowercase();
        egress_policy
            .classify_host(&host)
            .map_err(|error| InvalidField::new(field, error.to_string()))?;
    }
    Ok(())
}
