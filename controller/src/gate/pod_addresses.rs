//! The addresses of the cluster's pods, from which no review is accepted.
//!
//! The API server's own source address cannot be known: it may belong to any node, bridge or
//! tunnel.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    net::IpAddr,
    time::Duration,
};

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, core::ApiResource, runtime::watcher::Config};
use serde::Deserialize;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, timeout_at},
};

use crate::k8s::watcher::{OnForbidden, PartialObject, watch_objects};

/// Selects the scheduled pods that have not terminated. A terminated pod's status keeps an address
/// that may have been reassigned.
const FIELD_SELECTOR: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";

/// A pod can connect before kubelet has reported its address. While any pod has no address, the
/// first reviews from an unknown address wait this long for the status update.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a deleted pod's address is rejected: a force-deleted pod runs until kubelet stops it.
const TOMBSTONE_TTL: Duration = Duration::from_mins(1);

type PodObject = PartialObject<PodSpec, PodStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    host_network: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct PodStatus {
    #[serde(default, rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, Deserialize)]
struct PodIp {
    ip: IpAddr,
}

struct PodInfo {
    addresses: Box<[IpAddr]>,
    /// Whether the pod's namespace may proxy the API server's requests.
    is_trusted: bool,
}

#[derive(Default)]
struct PodCounts {
    trusted: u32,
    /// Includes deleted pods, until their tombstones expire.
    untrusted: u32,
}

#[derive(Default)]
struct State {
    /// Keyed by UID. Excludes pods with `hostNetwork`, which share the node's address.
    pods: HashMap<Box<str>, PodInfo>,
    counts: HashMap<IpAddr, PodCounts>,
    tombstones: VecDeque<(Instant, PodInfo)>,
    /// The UIDs of the untrusted pods that have no address yet.
    starting_pods: HashSet<Box<str>>,
    /// When each address that belongs to no pod first sent a review with a valid token.
    first_review_times: HashMap<IpAddr, Instant>,
}

pub struct PodAddresses {
    trusted_namespaces: Vec<String>,
    state: watch::Sender<State>,
}

impl PodAddresses {
    pub fn new(trusted_namespaces: Vec<String>) -> Self {
        Self { trusted_namespaces, state: watch::Sender::default() }
    }

    /// Signals `synced` once every pod is known. Never returns.
    pub async fn watch_pods(&self, client: &Client, synced: oneshot::Sender<()>) {
        let api = Api::all_with(client.clone(), &ApiResource::erase::<Pod>(&()));
        let project = |PodObject { metadata, spec, status }| {
            let namespace = metadata.namespace.unwrap_or_default();
            let pod = (!spec.host_network).then(|| PodInfo {
                addresses: status.pod_ips.iter().map(|entry| entry.ip.to_canonical()).collect(),
                is_trusted: self.trusted_namespaces.contains(&namespace),
            });
            (metadata.uid.unwrap_or_default().into_boxed_str(), pod)
        };
        let apply = |uid, pod: Option<Option<_>>| {
            self.state.send_modify(|state| state.set_pod(uid, pod.flatten()))
        };
        let config = Config::default().fields(FIELD_SELECTOR);
        watch_objects(api, config, OnForbidden::Retry, project, apply, synced).await;
    }

    /// Whether `address` is that of a pod outside the trusted namespaces.
    pub async fn is_untrusted_pod(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        let first_review_time = {
            let state = self.state.borrow();
            if state.counts.get(&address).is_some_and(|counts| counts.trusted > 0) {
                return false;
            }
            state.first_review_times.get(&address).copied()
        };
        // Adding a pod with this address removes the timestamp, so the common case returns here.
        if first_review_time.is_some_and(|time| time.elapsed() >= STATUS_TIMEOUT) {
            return false;
        }
        let deadline = first_review_time.unwrap_or_else(Instant::now) + STATUS_TIMEOUT;
        self.state.send_if_modified(|state| {
            state.expire_tombstones();
            if !state.counts.contains_key(&address) {
                state.first_review_times.entry(address).or_insert_with(Instant::now);
            }
            false
        });
        let is_decided =
            |state: &State| state.counts.contains_key(&address) || state.starting_pods.is_empty();
        drop(timeout_at(deadline, self.state.subscribe().wait_for(is_decided)).await);
        self.state.borrow().counts.get(&address).is_some_and(|counts| counts.trusted == 0)
    }
}

impl State {
    fn set_pod(&mut self, uid: Box<str>, pod: Option<PodInfo>) {
        self.expire_tombstones();
        self.starting_pods.remove(&uid);
        match (self.pods.remove(&uid), &pod) {
            (Some(old), None) if !old.is_trusted => {
                self.tombstones.push_back((Instant::now(), old))
            }
            (Some(old), _) => self.release_addresses(&old),
            (None, _) => {}
        }
        let Some(pod) = pod else { return };
        if pod.addresses.is_empty() && !pod.is_trusted {
            self.starting_pods.insert(uid.clone());
        }
        for address in &pod.addresses {
            self.first_review_times.remove(address);
            *self.counts.entry(*address).or_default().get_mut(pod.is_trusted) += 1;
        }
        self.pods.insert(uid, pod);
    }

    fn expire_tombstones(&mut self) {
        let is_expired = |(time, _): &mut (Instant, _)| time.elapsed() >= TOMBSTONE_TTL;
        while let Some((_, pod)) = self.tombstones.pop_front_if(is_expired) {
            self.release_addresses(&pod);
        }
    }

    fn release_addresses(&mut self, pod: &PodInfo) {
        for address in &pod.addresses {
            let Some(counts) = self.counts.get_mut(address) else { continue };
            *counts.get_mut(pod.is_trusted) -= 1;
            if counts.trusted + counts.untrusted == 0 {
                self.counts.remove(address);
            }
        }
    }
}

impl PodCounts {
    fn get_mut(&mut self, is_trusted: bool) -> &mut u32 {
        if is_trusted { &mut self.trusted } else { &mut self.untrusted }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const ADDRESS: &str = "192.0.2.1";

    fn set_pod(index: &PodAddresses, uid: &str, pod: Option<(&[&str], bool)>) {
        let pod = pod.map(|(addresses, is_trusted)| PodInfo {
            addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
            is_trusted,
        });
        index.state.send_modify(|state| state.set_pod(uid.into(), pod));
    }

    async fn is_rejected(index: &PodAddresses, address: &str) -> bool {
        index.is_untrusted_pod(address.parse().unwrap()).await
    }

    #[tokio::test(start_paused = true)]
    async fn rejects_every_address_of_a_pod_until_its_tombstone_expires() {
        let index = PodAddresses::new(Vec::new());
        assert!(!is_rejected(&index, ADDRESS).await);
        sleep(STATUS_TIMEOUT).await;
        for _ in 0..2 {
            set_pod(&index, "a", Some((&[ADDRESS, "2001:db8::1"], false)));
        }
        for address in [ADDRESS, "::ffff:192.0.2.1", "2001:db8::1"] {
            assert!(is_rejected(&index, address).await, "{address}");
        }
        set_pod(&index, "a", None);
        assert!(is_rejected(&index, ADDRESS).await);
        sleep(TOMBSTONE_TTL).await;
        assert!(!is_rejected(&index, ADDRESS).await);
    }

    #[tokio::test(start_paused = true)]
    async fn accepts_a_trusted_pod_that_reuses_an_address() {
        let index = PodAddresses::new(Vec::new());
        set_pod(&index, "a", Some((&[ADDRESS], false)));
        set_pod(&index, "a", None);
        set_pod(&index, "tunnel", Some((&[ADDRESS], true)));
        assert!(!is_rejected(&index, ADDRESS).await);
    }

    #[tokio::test(start_paused = true)]
    async fn waits_once_for_the_address_of_a_starting_pod() {
        let index = PodAddresses::new(Vec::new());
        set_pod(&index, "a", Some((&[], false)));
        set_pod(&index, "stuck", Some((&[], false)));
        let report_late = async {
            sleep(STATUS_TIMEOUT / 2).await;
            set_pod(&index, "a", Some((&[ADDRESS], false)));
        };
        assert!(tokio::join!(is_rejected(&index, ADDRESS), report_late).0);

        let start = Instant::now();
        for _ in 0..3 {
            assert!(!is_rejected(&index, "192.0.2.2").await);
        }
        assert_eq!(start.elapsed(), STATUS_TIMEOUT);
    }
}
