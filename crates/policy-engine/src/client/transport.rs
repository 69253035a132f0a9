//! One attempt at a call, on a pooled connection.

use std::{error::Error, sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::{
    Request, Response, StatusCode,
    body::Body,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, USER_AGENT},
    http::uri::Scheme,
};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use palisade_api::gate::Method;
use palisade_net::tls::{Identity, RootCerts, ServerTrust, build_client_config};
use quick_cache::sync::Cache;

use super::{
    Credentials, EgressMode, MAX_REPLY_BYTES,
    connect::{Connector, get_lowercase_host},
    error::AttemptError,
};
use crate::{Auth, Call, Json, Target, Trust};

/// The maximum number of connection pools. A `caBundle` can come from a request, so distinct
/// bundles must be bounded.
const MAX_POOL_COUNT: usize = 256;
const MAX_IDLE_PER_HOST: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
/// The HTTP/2 keep-alive interval and timeout. A pod that disappears does not close its connection,
/// which calls would otherwise keep using.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);

const JSON_MEDIA_TYPE: HeaderValue = HeaderValue::from_static("application/json");
const USER_AGENT_VALUE: HeaderValue =
    HeaderValue::from_static(concat!("palisade/", env!("CARGO_PKG_VERSION")));

type Pool = Arc<Client<HttpsConnector<Connector>, Full<Bytes>>>;

pub(super) struct Transport {
    egress_mode: Arc<EgressMode>,
    api_server: Option<kube::Client>,
    credentials: Credentials,
    root_certs: RootCerts,
    /// One pool per TLS configuration, so that a connection serves only calls with the same
    /// handshake.
    pools: Cache<(Trust, Option<Identity>), Pool>,
}

impl Transport {
    pub fn new(
        egress_mode: EgressMode,
        api_server: Option<kube::Client>,
        credentials: Credentials,
        root_certs: RootCerts,
    ) -> Self {
        let pools = Cache::new(MAX_POOL_COUNT);
        Self { egress_mode: Arc::new(egress_mode), api_server, credentials, root_certs, pools }
    }

    pub async fn send_attempt(&self, call: &Call) -> Result<Json, AttemptError> {
        match &call.target {
            Target::ApiServer => self.call_api_server(call).await,
            Target::Service { trust, auth } => self.call_service(call, trust, auth).await,
        }
    }

    async fn call_api_server(&self, call: &Call) -> Result<Json, AttemptError> {
        let client = self.api_server.as_ref();
        let client =
            client.ok_or_else(|| AttemptError::Rejected("no API server is configured".into()))?;
        let response = client.send(build_request(call).map(Into::into)).await;
        let response = response.map_err(|error| AttemptError::from_client_error(&error))?;
        if response.status() == StatusCode::FORBIDDEN
            && matches!(*self.egress_mode, EgressMode::Restricted { .. })
        {
            return Err(AttemptError::Rejected(
                "status 403; grant the permission in a ClusterRole labelled \
                 security.rancher.io/aggregate-to-gate=true"
                    .into(),
            ));
        }
        read_reply(response).await
    }

    async fn call_service(
        &self,
        call: &Call,
        trust: &Trust,
        auth: &Auth,
    ) -> Result<Json, AttemptError> {
        let is_verified = call.url.scheme() == Some(&Scheme::HTTPS) && *trust != Trust::Any;
        let get_host = || get_lowercase_host(&call.url);
        let (authorization, identity) = match auth {
            Auth::None => (None, None),
            Auth::Token | Auth::TokenForService | Auth::Basic(_) if !is_verified => {
                return Err(AttemptError::Rejected(
                    "credentials are sent over verified TLS only".into(),
                ));
            }
            Auth::TokenForService
                if self.egress_mode.is_listed_host_with_service_syntax(&get_host()) =>
            {
                (None, None)
            }
            Auth::Token | Auth::TokenForService => {
                let audience = self.egress_mode.get_audience(&get_host())?;
                (self.credentials.get_bearer_header(&audience).await?, None)
            }
            Auth::Basic(secret) => (Some(self.credentials.get_basic_header(secret)?), None),
            Auth::MutualTls(secret) => (None, Some(self.credentials.read_identity(secret)?)),
        };
        let mut request = build_request(call).map(Full::new);
        request.headers_mut().extend(authorization.map(|value| (AUTHORIZATION, value)));
        let response = self.get_pool(trust, identity)?.request(request).await;
        read_reply(response.map_err(|error| AttemptError::from_client_error(&error))?).await
    }

    fn get_pool(&self, trust: &Trust, identity: Option<Identity>) -> Result<Pool, AttemptError> {
        let key = (trust.clone(), identity);
        self.pools.get_or_insert_with(&key, || {
            let tls =
                self.load_trust(trust).and_then(|trust| build_client_config(trust, key.1.as_ref()));
            let tls = tls.map_err(|error| AttemptError::Rejected(format!("{error:#}")))?;
            let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
            let connector = connector.enable_http1().enable_http2();
            let pool = Client::builder(TokioExecutor::new())
                .timer(TokioTimer::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .pool_max_idle_per_host(MAX_IDLE_PER_HOST)
                .http2_keep_alive_interval(KEEP_ALIVE_INTERVAL)
                .http2_keep_alive_timeout(KEEP_ALIVE_INTERVAL)
                .build(connector.wrap_connector(Connector(self.egress_mode.clone())));
            Ok(Arc::new(pool))
        })
    }

    fn load_trust(&self, trust: &Trust) -> anyhow::Result<ServerTrust> {
        Ok(match trust {
            Trust::Default => ServerTrust::Roots(self.root_certs.clone()),
            Trust::Bundle(pem) => ServerTrust::Roots(RootCerts::from_pem(pem).context("caBundle")?),
            Trust::Any => ServerTrust::Any,
        })
    }
}

fn build_request(call: &Call) -> Request<Bytes> {
    let mut request = Request::new(call.body.clone().unwrap_or_default());
    *request.uri_mut() = call.url.clone();
    *request.method_mut() = match call.method {
        Method::Get => hyper::Method::GET,
        Method::Post => hyper::Method::POST,
    };
    let headers = request.headers_mut();
    headers.extend(call.headers.iter().cloned());
    headers.entry(ACCEPT).or_insert(JSON_MEDIA_TYPE);
    headers.entry(USER_AGENT).or_insert(USER_AGENT_VALUE);
    if call.body.is_some() {
        headers.entry(CONTENT_TYPE).or_insert(JSON_MEDIA_TYPE);
    }
    request
}

async fn read_reply<B>(response: Response<B>) -> Result<Json, AttemptError>
where
    B: Body<Error: Error + Send + Sync + 'static>,
{
    if !response.status().is_success() {
        return Err(AttemptError::Status(response.status()));
    }
    if response.body().size_hint().lower() > MAX_REPLY_BYTES as u64 {
        return Err(AttemptError::TooLarge);
    }
    let body = match Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => return Err(AttemptError::TooLarge),
        Err(error) => return Err(AttemptError::from_client_error(&*error)),
    };
    serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body))
        .map_err(|error| AttemptError::NotJson { line: error.line(), column: error.column() })
}
