//! Detects the deletion of the runtime component by a tool that runs no uninstall Job, such as
//! `helm rollback --no-hooks`.
//!
//! By then the component's RBAC permissions may be gone, but its open watches and gRPC streams
//! remain. An agent that has been told of the deletion cleans up its node when its pod stops.

use std::{collections::BTreeSet, fmt::Debug, time::Duration};

use k8s_openapi::{
    NamespaceResourceScope,
    api::apps::v1::{DaemonSet, Deployment},
};
use kube::{Api, Client, Resource, core::PartialObjectMeta, runtime::watcher::Config};
use palisade_api::names::RUNTIME_COMPONENT;
use tokio::{
    sync::{oneshot, watch},
    time::sleep,
};

use crate::k8s::watcher::{OnForbidden, watch_objects};

const AGENT_DAEMON_SET: &str = "palisade-agent";
const WORKLOADS: [&str; 2] = [AGENT_DAEMON_SET, RUNTIME_COMPONENT];

/// How long the leader keeps its streams open after SIGTERM if a workload has been deleted.
const NOTIFICATION_PERIOD: Duration = Duration::from_secs(5);

/// The names of the component's workloads whose deletion this replica has observed.
#[derive(Clone, Default)]
pub struct DeletedWorkloads(watch::Sender<BTreeSet<&'static str>>);

impl DeletedWorkloads {
    /// Watches the agents' DaemonSet and the controller's Deployment. Never returns.
    pub async fn watch_workloads(&self, client: &Client, namespace: &str) {
        tokio::join!(
            self.watch_workload::<DaemonSet>(client, namespace, AGENT_DAEMON_SET),
            self.watch_workload::<Deployment>(client, namespace, RUNTIME_COMPONENT),
        );
    }

    /// Waits until the component's removal state is `is_removed`. The component is removed only if
    /// both workloads are deleted, so that replacing one of them does not end enforcement.
    pub async fn wait_for_removal_state(&self, is_removed: bool) {
        let mut deleted = self.0.subscribe();
        drop(deleted.wait_for(|names| (names.len() == WORKLOADS.len()) == is_removed).await);
    }

    /// Returns at once unless a workload is deleted. Otherwise it leaves time for the deletion of
    /// the other one, and for the messages to the agents.
    pub async fn delay_shutdown(&self) {
        if !self.0.borrow().is_empty() {
            sleep(NOTIFICATION_PERIOD).await;
        }
    }

    async fn watch_workload<K>(&self, client: &Client, namespace: &str, name: &'static str)
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + Send + 'static,
    {
        let api = Api::<PartialObjectMeta<K>>::namespaced(client.clone(), namespace);
        let config = Config::default().fields(&format!("metadata.name={name}"));
        // With foreground deletion, the object outlives its pods.
        let project =
            |object: PartialObjectMeta<K>| ((), object.metadata.deletion_timestamp.is_some());
        let apply = |(), is_deleting: Option<bool>| {
            self.0.send_if_modified(|names| match is_deleting {
                Some(false) => names.remove(name),
                Some(true) | None => names.insert(name),
            });
        };
        let (synced, _) = oneshot::channel();
        watch_objects(api, config, OnForbidden::Retry, project, apply, synced).await;
    }
}
