//! Checks whether the stored statuses are current. A status outlives the controller that wrote it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::{
    api::coordination::v1::Lease,
    jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser},
};
use kube::{Resource, ResourceExt, api::GetParams, client::Body, core::Request};
use palisade_api::{NodeAgent, names::RUNTIME_COMPONENT};

use super::Cluster;

/// The state of the processes that a policy's status depends on.
pub struct Liveness {
    /// The name of the leader's pod, or why no leader is known to be running.
    pub leader: Result<String>,
    /// By node name. Empty for a user who may not read the agents' ConfigMap.
    pub agents: BTreeMap<String, NodeAgent>,
}

impl Liveness {
    /// Reads the runtime controller's Lease and the agents' ConfigMap concurrently.
    pub async fn load(cluster: &Cluster) -> Self {
        let (leader, agents) = futures::join!(get_leader(cluster), cluster.get_agents());
        Self { leader, agents: agents.unwrap_or_default() }
    }
}

async fn get_leader(cluster: &Cluster) -> Result<String> {
    let namespace = &cluster.palisade_namespace;
    let request = Request::new(Lease::url_path(&(), Some(namespace)));
    let request = request.get(RUNTIME_COMPONENT, &GetParams::default())?.map(Body::from);
    let response = cluster.client.send(request).await.context("cannot read the Lease")?;
    let status_code = response.status();
    ensure!(
        status_code.is_success(),
        "cannot read Lease {namespace}/{RUNTIME_COMPONENT} ({status_code}). Either the runtime \
         component is not installed, or --palisade-namespace is wrong"
    );
    let date = response.headers().get("date");
    let server_time = date.and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
    let lease = serde_json::from_slice(&response.into_body().collect_bytes().await?)?;
    find_holder(&lease, server_time.unwrap_or_else(Timestamp::now))
}

/// Returns the holder of `lease`, unless the Lease has expired at `server_time`.
///
/// `spec.renewTime` comes from the leader's clock, whereas the times in `managedFields` come from
/// the API server's, as `server_time` does. Using those makes the result immune to clock skew.
fn find_holder(lease: &Lease, server_time: Timestamp) -> Result<String> {
    let spec = lease.spec.clone().unwrap_or_default();
    let Some(holder) = spec.holder_identity.filter(|holder| !holder.is_empty()) else {
        bail!("no replica holds the Lease")
    };
    let spec_writes = lease.managed_fields().iter().filter(|entry| {
        entry.fields_v1.as_ref().is_some_and(|fields| fields.0["f:spec"]["f:renewTime"].is_object())
    });
    let renew_time = spec_writes.filter_map(|entry| Some(entry.time.as_ref()?.0)).max();
    let renew_time = renew_time.or(spec.renew_time.map(|time| time.0)).unwrap_or_default();
    let age = server_time.duration_since(renew_time);
    let duration = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into());
    ensure!(age <= duration, "{holder} last renewed the Lease {age:#} ago, limit {duration:#}");
    Ok(holder)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn lease_age_ignores_the_leaders_clock_and_metadata_writes() {
        let find_holder_after = |seconds, holder: &str| {
            let renewal = json!({"f:spec": {"f:renewTime": {}}});
            let managed_fields = json!([
                {"time": "1970-01-01T00:00:00Z", "fieldsV1": renewal},
                {"time": "1970-01-01T00:00:16Z", "fieldsV1": {"f:metadata": {}}},
            ]);
            let spec = json!({
                "holderIdentity": holder,
                "leaseDurationSeconds": 15,
                "renewTime": "2030-01-01T00:00:00.000000Z",
            });
            let lease = json!({"metadata": {"managedFields": managed_fields}, "spec": spec});
            find_holder(&from_value(lease).unwrap(), Timestamp::from_second(seconds).unwrap())
                .unwrap_or_else(|error| error.to_string())
        };
        assert_eq!(find_holder_after(15, "a"), "a");
        assert_eq!(find_holder_after(16, "a"), "a last renewed the Lease 16s ago, limit 15s");
        assert_eq!(find_holder_after(1, ""), "no replica holds the Lease");
    }
}
