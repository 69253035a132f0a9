//! Opens TCP connections, only to addresses that the egress policy allows.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use hyper::{Uri, http::uri::Scheme};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1;
use kube::Api;
use palisade_net::{
    connect::{AddressCheck, Destination, connect_tcp},
    egress::{EgressError, EgressPolicy, Host, Service},
};
use tokio::net::TcpStream;

use super::error::AttemptError;

/// The hosts that a client may connect to.
#[derive(Default)]
pub enum EgressMode {
    /// Any host. The kubectl plugin uses this mode, because the user supplies the policy.
    #[default]
    Unrestricted,
    /// Only the cluster's Services and the allowed hosts, which prevents SSRF.
    Restricted {
        /// The allowed hosts and address ranges.
        policy: EgressPolicy,
        /// Looks up Services.
        client: kube::Client,
    },
}

impl EgressMode {
    /// Whether `host` is an allowed external host of the form `name.namespace`, such as
    /// `example.com`.
    pub(super) fn is_listed_host_with_service_syntax(&self, host: &str) -> bool {
        let Self::Restricted { policy, .. } = self else { return false };
        matches!(policy.classify_host(host), Ok(Host::Listed(name)) if Service::from_host(name).is_some())
    }

    /// Returns `NAME.NAMESPACE.svc` for a Service in any form of its DNS name, and otherwise the host.
    pub(super) fn get_audience(&self, host: &str) -> Result<String, AttemptError> {
        let Self::Restricted { policy, .. } = self else { return Ok(host.to_owned()) };
        Ok(match policy.classify_host(host)? {
            Host::Service(Service { name, namespace }) => format!("{name}.{namespace}.svc"),
            Host::Listed(name) => name.to_owned(),
            Host::Address(address) => address.to_string(),
        })
    }

    async fn connect(self: Arc<Self>, url: Uri) -> Result<TokioIo<TcpStream>, AttemptError> {
        let host = get_lowercase_host(&url);
        let default_port = if url.scheme() == Some(&Scheme::HTTPS) { 443 } else { 80 };
        let port = url.port_u16().unwrap_or(default_port);
        let (destination, check) = match &*self {
            Self::Unrestricted => {
                (Destination::Name(host.trim_matches(['[', ']']).into()), AddressCheck::AllowAll)
            }
            Self::Restricted { policy, client } => {
                (find_destination(policy, client, &host).await?, AddressCheck::Policy(policy))
            }
        };
        // The timeout of the call covers the connection.
        Ok(TokioIo::new(connect_tcp(destination, port, check, Duration::MAX).await?))
    }
}

/// Returns the destination of `host`, if `policy` allows the host. A Service is looked up through
/// the API server, because DNS would also resolve an external name such as `example.com`.
async fn find_destination(
    policy: &EgressPolicy,
    client: &kube::Client,
    host: &str,
) -> Result<Destination, AttemptError> {
    let Service { name, namespace } = match policy.classify_host(host)? {
        Host::Address(address) => return Ok(Destination::Addresses(vec![address])),
        Host::Listed(name) => return Ok(to_absolute_name(name)),
        Host::Service(service) => service,
    };
    let description = format!("Service {namespace}/{name}");
    let result = Api::<v1::Service>::namespaced(client.clone(), &namespace).get_opt(&name).await;
    let service = result
        .map_err(|error| AttemptError::Connect(format!("cannot read {description}: {error}")))?;
    let Some(spec) = service.and_then(|service| service.spec) else {
        let error = EgressError::NotAllowed(format!("{name}.{namespace}"));
        return Err(AttemptError::Rejected(format!("there is no {description}, so {error}")));
    };
    if spec.type_.as_deref() == Some("ExternalName") {
        let target = spec.external_name.unwrap_or_default();
        return match policy.classify_host(&target) {
            Ok(Host::Listed(name)) => Ok(to_absolute_name(name)),
            Ok(Host::Address(address)) => Ok(Destination::Addresses(vec![address])),
            _ => Err(AttemptError::Rejected(format!(
                "{description} is an ExternalName for {target}, which gate.allowedHosts does not list"
            ))),
        };
    }
    let addresses = spec.cluster_ips.iter().flatten().filter_map(|address| address.parse().ok());
    Ok(match addresses.collect::<Vec<_>>() {
        headless if headless.is_empty() => {
            to_absolute_name(&format!("{name}.{namespace}.svc.{}", policy.cluster_domain))
        }
        addresses => Destination::Addresses(addresses),
    })
}

/// Appends a trailing dot to `name`. Otherwise a pod's DNS search list could match a namespace named
/// `com`.
fn to_absolute_name(name: &str) -> Destination {
    Destination::Name(format!("{name}."))
}

pub(super) fn get_lowercase_host(url: &Uri) -> String {
    url.host().unwrap_or_default().to_ascii_lowercase()
}

/// Adapts an [`EgressMode`] to the connector interface of hyper's client.
#[derive(Clone)]
pub(super) struct Connector(pub Arc<EgressMode>);

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = AttemptError;
    type Future = BoxFuture<'static, Result<Self::Response, AttemptError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), AttemptError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        self.0.clone().connect(url).boxed()
    }
}
