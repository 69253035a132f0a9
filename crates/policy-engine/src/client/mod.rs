//! The HTTP client for the API calls and ConfigMap reads of policies.
//!
//! ```text
//! cache → calls in flight → attempts → transport → connect → egress policy
//! ```

mod cache;
mod connect;
mod credentials;
mod error;
mod token_issuer;
mod transport;

use std::{sync::Arc, time::Duration};

use dashmap::{DashMap, Entry};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use hyper::Uri;
use palisade_api::gate::Method;
use palisade_net::backoff::Backoff;
pub use palisade_net::tls::RootCerts;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::{cache::Cache, error::AttemptError, transport::Transport};
pub use self::{
    connect::EgressMode,
    credentials::{Credentials, TokenSource},
    token_issuer::TokenIssuer,
};
use crate::{ApiCallClient, Call, CallError, Json, Target, call::format_config_map_path};

const MAX_REPLY_BYTES: usize = 4 << 20;
const INITIAL_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const CONFIG_MAP_TIMEOUT: Duration = Duration::from_secs(3);

/// The configuration of a [`Client`]. The default allows any host, and has no API server and no
/// credentials.
#[derive(Default)]
pub struct Settings {
    /// The hosts that calls may connect to.
    pub egress_mode: EgressMode,
    /// The Kubernetes client for `urlPath` and `configMap` entries.
    pub api_server: Option<kube::Client>,
    /// The token source and the mounted Secrets.
    pub credentials: Credentials,
    /// The CAs for calls without a `caBundle`.
    pub root_certs: RootCerts,
    /// Called once per call, for metrics.
    pub observer: Option<Observer>,
}

/// A callback that receives the outcome and the duration of each call.
pub type Observer = Box<dyn Fn(CallOutcome, Duration) + Send + Sync>;

/// How a call completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallOutcome {
    /// The server returned a successful response.
    Succeeded,
    /// The call failed, timed out or was cancelled.
    Failed,
    /// The reply came from the cache.
    Cached,
    /// The reply came from an identical call that was in flight.
    Shared,
}

/// An [`ApiCallClient`] with caching, deduplication and retries. Clones share their state.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    transport: Transport,
    cache: Cache,
    /// The references are weak, so that a call is cancelled when its last waiter is dropped.
    in_flight: DashMap<Arc<Call>, WeakShared<CallFuture>>,
    observer: Option<Observer>,
}

type CallFuture = BoxFuture<'static, Result<Json, AttemptError>>;

impl Client {
    /// Creates a client. Connections are opened on first use.
    pub fn new(settings: Settings) -> Self {
        let Settings { egress_mode, api_server, credentials, root_certs, observer } = settings;
        let transport = Transport::new(egress_mode, api_server, credentials, root_certs);
        let (cache, in_flight) = (Cache::new(), DashMap::new());
        Self(Arc::new(Inner { transport, cache, in_flight, observer }))
    }

    /// Joins an identical call in flight, or starts `call`. Also returns the outcome to report on
    /// success.
    fn join_or_start_call(&self, call: Call) -> (Shared<CallFuture>, CallOutcome) {
        let in_flight = &self.0.in_flight;
        if let Some(shared_call) = in_flight.get(&call).and_then(|weak| weak.upgrade()) {
            return (shared_call, CallOutcome::Shared);
        }
        let call = Arc::new(call);
        // Another thread may have started the same call since the lookup. `entry` locks the shard.
        let entry = in_flight.entry(call.clone());
        if let Entry::Occupied(occupied) = &entry
            && let Some(shared_call) = occupied.get().upgrade()
        {
            return (shared_call, CallOutcome::Shared);
        }
        let shared_call = InFlightCall { client: self.0.clone(), call }.run().boxed().shared();
        if let Some(weak) = shared_call.downgrade() {
            entry.insert(weak);
        }
        (shared_call, CallOutcome::Succeeded)
    }
}

/// The task of a call in flight. Identical calls can join until the task is dropped.
struct InFlightCall {
    client: Arc<Inner>,
    call: Arc<Call>,
}

impl InFlightCall {
    async fn run(self) -> Result<Json, AttemptError> {
        let (mut retry_count, mut backoff) = (0, Backoff::new(INITIAL_BACKOFF, MAX_BACKOFF));
        loop {
            let result = timeout(self.call.timeout, self.send_attempt()).await;
            match result.unwrap_or(Err(AttemptError::Timeout(self.call.timeout))) {
                Err(error) if error.is_transient() && retry_count < self.call.retries => {
                    sleep(backoff.next_delay()).await;
                    retry_count += 1;
                }
                result => {
                    return result.inspect(|reply| self.client.cache.insert(&self.call, reply));
                }
            }
        }
    }

    /// Resends once if the connection is lost, because a server may close an idle connection just
    /// as the client reuses it. Calls have no side effects, so resending is safe.
    async fn send_attempt(&self) -> Result<Json, AttemptError> {
        match self.client.transport.send_attempt(&self.call).await {
            Err(AttemptError::ConnectionLost(_)) => {
                self.client.transport.send_attempt(&self.call).await
            }
            result => result,
        }
    }
}

impl Drop for InFlightCall {
    fn drop(&mut self) {
        self.client.in_flight.remove(&self.call);
    }
}

/// Reports a call to the observer on drop, so that a cancelled call is counted too.
struct CallTimer<'a> {
    observer: &'a Option<Observer>,
    start_time: Instant,
    outcome: CallOutcome,
}

impl Drop for CallTimer<'_> {
    fn drop(&mut self) {
        if let Some(observer) = self.observer {
            observer(self.outcome, self.start_time.elapsed());
        }
    }
}

impl ApiCallClient for Client {
    async fn call(&self, call: Call, deadline: Instant) -> Result<Json, CallError> {
        let observer = &self.0.observer;
        let mut timer =
            CallTimer { observer, start_time: Instant::now(), outcome: CallOutcome::Failed };
        let (result, outcome) = match self.0.cache.get(&call) {
            Some(reply) => (Ok(Ok(reply)), CallOutcome::Cached),
            None => {
                let (shared_call, outcome) = self.join_or_start_call(call);
                (timeout_at(deadline, shared_call).await, outcome)
            }
        };
        let result = result.map_err(|_| CallError("timed out at the webhook's deadline".into()))?;
        let reply = result.map_err(|error| CallError(error.to_string()))?;
        timer.outcome = outcome;
        Ok(reply)
    }

    async fn get_config_map(
        &self,
        namespace: &str,
        name: &str,
        deadline: Instant,
    ) -> Result<Json, CallError> {
        let url = Uri::try_from(format_config_map_path(namespace, name));
        let url = url.map_err(|error| CallError(error.to_string()))?;
        self.call(build_api_server_call(url), deadline).await
    }
}

fn build_api_server_call(url: Uri) -> Call {
    Call {
        target: Target::ApiServer,
        method: Method::Get,
        url,
        headers: Vec::new(),
        body: None,
        timeout: CONFIG_MAP_TIMEOUT,
        retries: 0,
        cache_ttl: Duration::ZERO,
    }
}
