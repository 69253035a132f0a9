//! Resolves an owner that no watch has reported: the owner is new, deleted, or of a kind that is
//! not watched yet.

use std::{collections::HashMap, fmt::Debug, sync::Arc, time::Duration};

use anyhow::Result;
use kube::{
    Api, Client, Resource,
    api::ListParams,
    core::{ApiResource, DynamicResourceScope, GroupVersionKind},
    discovery::{Scope, pinned_kind},
};
use palisade_api::workload_kinds::find_kind;
use serde::de::DeserializeOwned;
use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::{debug, info};

use super::{
    index::OwnerLookupError,
    model::{OwnerInfo, OwnerRef},
    shared_index::SharedIndex,
    watches::{Metadata, Watches},
};
use crate::k8s::watcher::OnForbidden;

/// How long to wait for the watch to report an owner that a GET has found.
const WATCH_EVENT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a permanent error from watching a kind is cached.
const UNWATCHABLE_KIND_TTL: Duration = Duration::from_secs(10);

/// Looks up owners, and starts a watch for each custom owner kind.
pub struct OwnerResolver {
    client: Client,
    index: SharedIndex,
    /// The watch of each owner kind that is not built in, keyed by group and kind.
    watches: Mutex<HashMap<(String, String), JoinSet<()>>>,
    unwatchable_kinds: Mutex<HashMap<GroupVersionKind, Instant>>,
}

impl OwnerResolver {
    /// Creates a resolver that watches no custom kind yet.
    pub fn new(client: Client, index: SharedIndex) -> Self {
        Self { client, index, watches: Mutex::default(), unwatchable_kinds: Mutex::default() }
    }

    /// Stores `owner` or its lookup error in the index. An `Err` requests a retry.
    pub async fn resolve(&self, owner: Arc<OwnerRef>, failure_count: u32) -> Result<()> {
        if !self.is_unresolved(&owner) {
            return Ok(());
        }
        let gvk = owner.to_gvk();
        // A failing API extension must not block its pods indefinitely. A built-in owner is likely
        // to carry a policy label, so its lookup is retried without limit.
        let is_retry_limit_reached =
            failure_count >= 3 && find_kind(&gvk.group, &gvk.kind).is_none();
        let lookup_error = match self.look_up_owner(&owner, &gvk).await {
            Ok(None) => return Ok(()),
            Ok(Some(lookup_error)) => lookup_error,
            Err(error) if !is_retry_limit_reached && !is_permanent_error(&error) => {
                return Err(error.into());
            }
            Err(error) => {
                debug!(kind = &*owner.kind, %error, "cannot read an owner");
                OwnerLookupError::Unreadable
            }
        };
        self.index.with_lock(|index| index.set_owner_lookup_error(owner, lookup_error));
        Ok(())
    }

    async fn look_up_owner(
        &self,
        owner: &OwnerRef,
        gvk: &GroupVersionKind,
    ) -> kube::Result<Option<OwnerLookupError>> {
        let Some((kind, scope)) = self.ensure_watched(gvk).await? else {
            return Ok(Some(OwnerLookupError::Unreadable));
        };
        let Some(object) = fetch_owner::<Metadata>(&self.client, &kind, &scope, owner).await?
        else {
            return Ok(Some(OwnerLookupError::NotFound));
        };

        // Prefer the watch event, which is ordered with the owner's later changes. The GET response
        // is not.
        let deadline = Instant::now() + WATCH_EVENT_TIMEOUT;
        while self.is_unresolved(owner) && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
        }
        let (uid, info) = OwnerInfo::from_object(&kind, &object.metadata, &Default::default());
        self.index.with_lock(|index| {
            if index.is_owner_unresolved(owner) {
                index.set_owner(uid, Some(info));
            }
        });
        Ok(None)
    }

    /// Ensures that `gvk` is watched. Returns `None` if the controller cannot watch it, and caches
    /// that result for all objects of the kind.
    async fn ensure_watched(
        &self,
        gvk: &GroupVersionKind,
    ) -> kube::Result<Option<(ApiResource, Scope)>> {
        if let Some(kind) = find_kind(&gvk.group, &gvk.kind) {
            return Ok(Some((kind.to_api_resource(), Scope::Namespaced)));
        }
        let mut unwatchable_kinds = self.unwatchable_kinds.lock().await;
        unwatchable_kinds.retain(|_, failed_at| failed_at.elapsed() < UNWATCHABLE_KIND_TTL);
        if unwatchable_kinds.contains_key(gvk) {
            return Ok(None);
        }
        drop(unwatchable_kinds);
        match self.start_watch(gvk).await {
            Err(error) if is_permanent_error(&error) => {
                debug!(kind = gvk.kind, %error, "cannot watch an owner kind");
                self.unwatchable_kinds.lock().await.insert(gvk.clone(), Instant::now());
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    async fn start_watch(&self, gvk: &GroupVersionKind) -> kube::Result<(ApiResource, Scope)> {
        let (kind, capabilities) = pinned_kind(&self.client, gvk).await?;
        let api = Api::<Metadata>::all_with(self.client.clone(), &kind);
        api.list(&ListParams::default().limit(1)).await?;

        let mut watches = self.watches.lock().await;
        let join_set = watches.entry((kind.group.clone(), kind.kind.clone())).or_default();
        join_set.try_join_next();
        if join_set.is_empty() {
            info!(group = kind.group, kind = kind.kind, "watching an additional owner kind");
            let (client, index) = (&self.client, &self.index);
            Watches { client, index, join_set, on_forbidden: OnForbidden::End }
                .watch_owners(kind.clone());
        }
        Ok((kind, capabilities.scope))
    }

    fn is_unresolved(&self, owner: &OwnerRef) -> bool {
        self.index.with_lock(|index| index.is_owner_unresolved(owner))
    }
}

/// Reads the object of type `kind` that `owner` refers to. Returns `None` if no object has the
/// reference's name and UID.
pub async fn fetch_owner<K>(
    client: &Client,
    kind: &ApiResource,
    scope: &Scope,
    owner: &OwnerRef,
) -> kube::Result<Option<K>>
where
    K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>
        + Clone
        + Debug
        + DeserializeOwned,
{
    let api = match scope {
        Scope::Cluster => Api::<K>::all_with(client.clone(), kind),
        Scope::Namespaced => Api::namespaced_with(client.clone(), &owner.key.namespace, kind),
    };
    let has_uid = |object: &K| object.meta().uid.as_deref() == Some(&owner.uid);
    Ok(api.get_opt(&owner.key.name).await?.filter(has_uid))
}

/// Whether an immediate retry would fail with the same error.
pub fn is_permanent_error(error: &kube::Error) -> bool {
    match error {
        kube::Error::Api(status) => matches!(status.code, 400 | 403..=405),
        kube::Error::Discovery(_) | kube::Error::BuildRequest(_) => true,
        _ => false,
    }
}
