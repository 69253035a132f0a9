//! The interface between the evaluator and an HTTP client: fully rendered calls and their errors.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::{
    Uri,
    header::{HeaderName, HeaderValue},
};
use palisade_api::gate::Method;
use tokio::time::Instant;

use crate::Json;

/// Makes calls and reads ConfigMaps. The engine drops either future at the review's deadline.
pub trait ApiCallClient: Sync {
    /// Sends `call` and returns the JSON body of a successful response.
    fn call(
        &self,
        call: Call,
        deadline: Instant,
    ) -> impl Future<Output = Result<Json, CallError>> + Send;

    /// Returns the ConfigMap object. `namespace` and `name` are valid Kubernetes names.
    fn get_config_map(
        &self,
        namespace: &str,
        name: &str,
        deadline: Instant,
    ) -> impl Future<Output = Result<Json, CallError>> + Send;
}

pub(crate) fn format_config_map_path(namespace: &str, name: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/configmaps/{name}")
}

/// One HTTP request. Equal calls may share a reply.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// The API server, or a service with its TLS and authentication settings.
    pub target: Target,
    /// The HTTP method.
    pub method: Method,
    /// Absolute for a service; a path and a query for the API server.
    pub url: Uri,
    /// The policy's own headers. None of them frames or routes the request.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// The JSON that a POST sends.
    pub body: Option<Bytes>,
    /// The timeout of each attempt.
    pub timeout: Duration,
    /// The number of attempts after the first.
    pub retries: u8,
    /// How long the reply may be reused. Zero means only while the call is in flight.
    pub cache_ttl: Duration,
}

/// The destination of a [`Call`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// The Kubernetes API server.
    ApiServer,
    /// A JSON web service.
    Service {
        /// The server certificates to accept.
        trust: Trust,
        /// The credential to send.
        auth: Auth,
    },
}

/// Which server certificates are accepted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Trust {
    /// The client's default CAs, because the policy sets no `caBundle`.
    Default,
    /// The CAs in this PEM bundle.
    Bundle(Arc<str>),
    /// Any certificate, for `insecureSkipVerify`.
    Any,
}

/// How the client authenticates to a service.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Auth {
    /// No credential.
    None,
    /// A service account token. The engine requests it only over verified TLS.
    Token,
    /// The default: a service account token, sent only if the host is a Service of the cluster.
    TokenForService,
    /// The username and password in this Secret of Palisade's namespace.
    Basic(Arc<str>),
    /// The certificate and key in this Secret of Palisade's namespace.
    MutualTls(Arc<str>),
}

/// The cause of a failed call. The admission response includes it, so it must contain no response
/// body and no credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CallError(pub String);

/// Whether `name` is valid for a namespace, a ConfigMap or a Secret.
pub(crate) fn is_object_name(name: &str) -> bool {
    let is_alphanumeric =
        |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    name.len() <= 253
        && name.starts_with(is_alphanumeric)
        && name
            .chars()
            .all(|character| is_alphanumeric(character) || character == '-' || character == '.')
}
