//! Certificate verification for HTTPS servers.

use std::sync::Arc;

use palisade_net::tls::{RootCerts, ServerTrust, build_client_config};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::TlsConnector;

use crate::credentials::normalize_pem;
use crate::{Error, Result};

/// Builds a connector that trusts the certificates in `ca_bundle`, as CAs and as server
/// certificates, or the public root CAs by default. Malformed PEM sections are skipped.
pub fn build_connector(ca_bundle: Option<&str>) -> Result<TlsConnector> {
    let trust = match ca_bundle.map(normalize_pem) {
        None => ServerTrust::Roots(RootCerts::default()),
        Some(pem) => {
            let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten();
            ServerTrust::from_pinned(certificates.collect())
                .map_err(|_| Error::credentials("ca.crt contains no PEM-encoded certificate"))?
        }
    };
    let config = build_client_config(trust, None).expect("only a client identity can be invalid");
    Ok(Arc::new(config).into())
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd,
    };
    use rustls::ServerConfig;
    use rustls::pki_types::PrivatePkcs8KeyDer;
    use tokio_rustls::TlsAcceptor;

    use super::*;

    /// Returns a TLS acceptor for `git.test`, and its self-signed certificate.
    fn create_server(expiry_year: i32) -> (TlsAcceptor, String) {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new(["git.test".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(expiry_year, 1, 1);
        let certificate = params.self_signed(&key).unwrap();
        (create_acceptor(&certificate, &key), certificate.pem())
    }

    fn create_acceptor(certificate: &rcgen::Certificate, key: &KeyPair) -> TlsAcceptor {
        let provider = build_connector(None).unwrap().config().crypto_provider().clone();
        let builder =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let config = builder
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key);
        Arc::new(config.unwrap()).into()
    }

    async fn is_trusted(ca_bundle: Option<&str>, server: &TlsAcceptor, name: &'static str) -> bool {
        let (client_stream, server_stream) = tokio::io::duplex(1 << 16);
        let connecting =
            build_connector(ca_bundle).unwrap().connect(name.try_into().unwrap(), client_stream);
        tokio::join!(connecting, server.accept(server_stream)).0.is_ok()
    }

    #[tokio::test]
    async fn trusts_issued_certificate_only_with_its_ca_and_name() {
        let [ca, other_ca] = [(); 2].map(|()| {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
        });
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["git.test".to_owned()]).unwrap();
        let server = create_acceptor(&params.signed_by(&key, &ca).unwrap(), &key);
        assert!(is_trusted(Some(&ca.pem()), &server, "git.test").await);
        assert!(!is_trusted(Some(&ca.pem()), &server, "other.test").await);
        assert!(!is_trusted(Some(&other_ca.pem()), &server, "git.test").await);
        assert!(!is_trusted(None, &server, "git.test").await);
    }

    #[tokio::test]
    async fn trusts_self_signed_server_only_if_listed_named_and_unexpired() {
        let ((current, current_pem), (expired, expired_pem)) =
            (create_server(4000), create_server(2000));
        let crlf_bundle = format!("\u{feff}{expired_pem}{current_pem}").replace('\n', "\r\n");
        assert!(is_trusted(Some(&crlf_bundle), &current, "git.test").await);
        assert!(!is_trusted(Some(&current_pem), &current, "other.test").await);
        assert!(!is_trusted(Some(&expired_pem), &current, "git.test").await);
        assert!(!is_trusted(None, &current, "git.test").await);
        assert!(!is_trusted(Some(&expired_pem), &expired, "git.test").await);
        assert!(build_connector(Some("not PEM")).is_err());
    }
}
