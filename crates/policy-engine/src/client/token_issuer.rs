//! Issues a service account token for each audience, so that no service can replay one to another.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::{Api, api::PostParams};
use quick_cache::sync::Cache;
use tokio::{
    sync::{Mutex, OnceCell},
    time::Instant,
};

use super::error::AttemptError;

/// The shortest lifetime that the API server grants.
const TOKEN_LIFETIME_SECONDS: u32 = 600;
/// A token is renewed at half its lifetime, so it never expires in transit.
const RENEWAL_AGE: Duration = Duration::from_secs(TOKEN_LIFETIME_SECONDS as u64 / 2);
const MAX_AUDIENCE_COUNT: usize = 1024;

/// Requests and caches the tokens of one ServiceAccount.
pub struct TokenIssuer {
    api: Api<ServiceAccount>,
    service_account: String,
    /// Tokens are bound to this pod, and are invalidated when the pod is deleted.
    pod_name: String,
    api_server_audiences: OnceCell<Vec<String>>,
    /// Keyed by audience. The lock makes concurrent calls share one TokenRequest.
    tokens: Cache<String, Arc<Mutex<Option<IssuedToken>>>>,
}

struct IssuedToken {
    token: String,
    issue_time: Instant,
}

impl TokenIssuer {
    /// Creates an issuer of tokens that are bound to the pod `pod_name`. `client` needs the
    /// permission to create `serviceaccounts/token` for `service_account`.
    pub fn new(
        client: kube::Client,
        namespace: &str,
        service_account: &str,
        pod_name: &str,
    ) -> Self {
        Self {
            api: Api::namespaced(client, namespace),
            service_account: service_account.to_owned(),
            pod_name: pod_name.to_owned(),
            api_server_audiences: OnceCell::new(),
            tokens: Cache::new(MAX_AUDIENCE_COUNT),
        }
    }

    pub(super) async fn get_token(&self, audience: &str) -> Result<String, AttemptError> {
        let slot =
            self.tokens.get_or_insert_with(audience, || Ok::<_, AttemptError>(Arc::default()))?;
        let mut slot = slot.lock().await;
        if let Some(issued) =
            slot.as_ref().filter(|issued| issued.issue_time.elapsed() < RENEWAL_AGE)
        {
            return Ok(issued.token.clone());
        }
        // The response to a request without audiences lists the API server's own audiences.
        let get_default_audiences = || async {
            Ok::<_, AttemptError>(self.request_token(Vec::new()).await?.spec.audiences)
        };
        let api_server_audiences =
            self.api_server_audiences.get_or_try_init(get_default_audiences).await?;
        if api_server_audiences.iter().any(|accepted| accepted == audience) {
            return Err(AttemptError::Rejected(format!(
                "the API server accepts the audience {audience}, so no token is sent to that host; \
                 use urlPath, or auth type none"
            )));
        }
        let issue_time = Instant::now();
        let status = self.request_token(vec![audience.to_owned()]).await?.status;
        let token = status
            .ok_or_else(|| AttemptError::Connect("the TokenRequest has no status".into()))?
            .token;
        Ok(slot.insert(IssuedToken { token, issue_time }).token.clone())
    }

    async fn request_token(&self, audiences: Vec<String>) -> Result<TokenRequest, AttemptError> {
        let pod = BoundObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Pod".to_owned()),
            name: Some(self.pod_name.clone()),
            uid: None,
        };
        let spec = TokenRequestSpec {
            audiences,
            bound_object_ref: Some(pod),
            expiration_seconds: Some(TOKEN_LIFETIME_SECONDS.into()),
        };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        let name = &self.service_account;
        let result = self.api.create_token_request(name, &PostParams::default(), &request).await;
        result.map_err(|error| {
            let message = format!("cannot request a token for ServiceAccount {name}: {error}");
            AttemptError::Connect(message)
        })
    }
}
