//! Reads the protocol and TLS settings from the `OTEL_*` environment variables.

use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use opentelemetry_http::hyper::HyperClient;
use palisade_net::tls::{self, RootCerts, ServerTrust};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[expect(clippy::large_enum_variant, reason = "the value is short-lived and never stored")]
pub(crate) enum Transport {
    Grpc(ClientTlsConfig),
    Http(HyperClient<HttpsConnector<HttpConnector>>),
}

/// Returns the transport for `signal`, which is `LOGS` or `METRICS`, or `None` if the signal has no
/// endpoint or is disabled.
pub(crate) fn load_transport(signal: &str) -> Result<Option<Transport>> {
    let get_variable = |name: String| env::var(name).ok().filter(|value| !value.is_empty());
    let get_setting = |name: &str| {
        get_variable(format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
            .or_else(|| get_variable(format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let has_value = |name: String, value: &str| {
        get_variable(name).is_some_and(|actual| actual.eq_ignore_ascii_case(value))
    };
    if get_setting("ENDPOINT").is_none()
        || has_value("OTEL_SDK_DISABLED".into(), "true")
        || has_value(format!("OTEL_{signal}_EXPORTER"), "none")
    {
        return Ok(None);
    }
    let read_file = |name| -> Result<_> {
        let Some(path) = get_setting(name) else { return Ok(None) };
        let bytes = fs::read(&path).with_context(|| format!("cannot read {path}"))?;
        Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
    };
    let ca_bundle = read_file("CERTIFICATE")?;
    let identity = read_file("CLIENT_CERTIFICATE")?.zip(read_file("CLIENT_KEY")?);
    Ok(Some(match get_setting("PROTOCOL").as_deref() {
        // tonic does not accept a rustls configuration.
        Some("grpc") => {
            let mut tls = match ca_bundle {
                Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                None => ClientTlsConfig::new().with_webpki_roots(),
            };
            if let Some((chain, key)) = identity {
                tls = tls.identity(Identity::from_pem(chain, key));
            }
            Transport::Grpc(tls)
        }
        None | Some("http/protobuf") => {
            let roots = match ca_bundle {
                Some(pem) => {
                    let certificates = CertificateDer::pem_slice_iter(pem.as_bytes());
                    RootCerts::new(certificates.collect::<Result<_, _>>()?)?
                }
                None => RootCerts::default(),
            };
            let identity = identity.map(|(chain, key)| tls::Identity { chain, key });
            let tls = tls::build_client_config(ServerTrust::Roots(roots), identity.as_ref())?;
            let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
            let millis = get_setting("TIMEOUT").and_then(|millis| millis.parse().ok());
            let timeout = millis.map_or(DEFAULT_TIMEOUT, Duration::from_millis);
            Transport::Http(HyperClient::new(connector.enable_http1().build(), timeout, None))
        }
        Some(other) => bail!("unsupported OTLP protocol {other:?}, expected grpc or http/protobuf"),
    }))
}
