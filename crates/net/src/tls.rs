//! TLS client configuration: the trusted server certificates and the client certificate.

use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};

/// The text is not valid PEM, or has no certificate. The PEM parser's error is omitted because it
/// quotes the input.
#[derive(Debug, thiserror::Error)]
#[error("the text contains no PEM certificate")]
pub struct NoCertificateError;

/// Returns every certificate in `pem`, which may start with a byte order mark.
pub fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, NoCertificateError> {
    let pem = pem.trim_start_matches('\u{feff}').as_bytes();
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    certificates.ok().filter(|certificates| !certificates.is_empty()).ok_or(NoCertificateError)
}

/// A set of trusted root CAs. Cloning shares the data.
#[derive(Clone, Debug)]
pub struct RootCerts(Arc<RootCertStore>);

impl Default for RootCerts {
    /// Returns Mozilla's root CAs, because the container image has no trust store.
    fn default() -> Self {
        Self(Arc::new(webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect()))
    }
}

impl RootCerts {
    /// Creates a set of only `certificates`. Fails if one of them is invalid.
    pub fn new(certificates: Vec<CertificateDer>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        certificates.into_iter().try_for_each(|root| roots.add(root))?;
        Ok(Self(roots.into()))
    }

    /// Creates a set of only the CAs in `pem`. Fails if `pem` has no certificate or an invalid one.
    pub fn from_pem(pem: &str) -> Result<Self> {
        Self::new(parse_certificates(pem)?)
    }

    /// Adds the CAs in `pem`. Fails if `pem` has no certificate or an invalid one.
    pub fn add(&mut self, pem: &str) -> Result<()> {
        Arc::make_mut(&mut self.0).extend(Self::from_pem(pem)?.0.roots.iter().cloned());
        Ok(())
    }
}

/// The server certificates that a client accepts.
#[derive(Debug)]
pub enum ServerTrust {
    /// A certificate for the server's name that chains to one of these CAs.
    Roots(RootCerts),
    /// As `Roots`, and also one of the listed certificates itself. `openssl req -x509` marks a
    /// self-signed certificate as a CA, which Git accepts as a leaf and webpki rejects.
    RootsOrPinned(RootCerts, Vec<CertificateDer<'static>>),
    /// Any certificate, for `insecureSkipVerify`.
    Any,
}

impl ServerTrust {
    /// Trusts each of `certificates` both as a CA and as a server's own certificate. Invalid
    /// certificates are skipped, and the result is an error if none is valid.
    pub fn from_pinned(
        certificates: Vec<CertificateDer<'static>>,
    ) -> Result<Self, NoCertificateError> {
        let mut roots = RootCertStore::empty();
        match roots.add_parsable_certificates(certificates.iter().cloned()) {
            (0, _) => Err(NoCertificateError),
            _ => Ok(Self::RootsOrPinned(RootCerts(roots.into()), certificates)),
        }
    }
}

/// A client certificate for mutual TLS. The type has no `Debug` implementation, which would print
/// the key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity {
    /// The certificate chain in PEM, starting with the client's own certificate.
    pub chain: String,
    /// The private key in PEM.
    pub key: String,
}

/// Builds a client configuration without ALPN protocols. Fails only if `identity` is invalid.
pub fn build_client_config(
    trust: ServerTrust,
    identity: Option<&Identity>,
) -> Result<ClientConfig> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster")]
    let provider = rustls::crypto::ring::default_provider();
    let algorithms = provider.signature_verification_algorithms;
    let config = ClientConfig::builder_with_provider(provider.into());
    let config = config.with_safe_default_protocol_versions()?;
    let config = match trust {
        ServerTrust::Roots(roots) => config.with_root_certificates(roots.0),
        trust => config
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { trust, algorithms })),
    };
    let Some(Identity { chain, key }) = identity else { return Ok(config.with_no_client_auth()) };
    // The PEM parser's error is omitted because it quotes the input.
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok();
    let key = key.context("the client key is not a PEM private key")?;
    let chain = parse_certificates(chain).context("invalid client certificate")?;
    config.with_client_auth_cert(chain, key).context("invalid client certificate or key")
}

/// Implements the kinds of [`ServerTrust`] that rustls's own verifier does not support.
#[derive(Debug)]
struct Verifier {
    trust: ServerTrust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (roots, pinned) = match &self.trust {
            ServerTrust::Roots(roots) => (&roots.0, &[][..]),
            ServerTrust::RootsOrPinned(roots, pinned) => (&roots.0, &pinned[..]),
            ServerTrust::Any => return Ok(ServerCertVerified::assertion()),
        };
        let (parsed, algorithms) = (certificate.try_into()?, self.algorithms.all);
        match verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms) {
            // The validity period is checked first, and has separate error variants.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if pinned.contains(certificate) => {}
            result => result?,
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
