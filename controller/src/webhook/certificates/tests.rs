use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::ClientConfig;
use tokio_rustls::TlsConnector;

use super::*;

type Ca = CertifiedIssuer<'static, KeyPair>;

const NAME: &str = "palisade-gate.palisade-system.svc";

fn generate_ca() -> Ca {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

fn create_connector(bundle: &str, client_ca: Option<&Ca>) -> TlsConnector {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(bundle.as_bytes()).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(create_crypto_provider());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let Some(issuer) = client_ca else { return Arc::new(config.with_no_client_auth()).into() };
    let key = KeyPair::generate().unwrap();
    let chain = vec![CertificateParams::default().signed_by(&key, issuer).unwrap().into()];
    let config = config.with_client_auth_cert(chain, key.serialize_der().try_into().unwrap());
    Arc::new(config.unwrap()).into()
}

#[tokio::test]
async fn mtls_acceptor_accepts_only_certificates_from_the_client_ca() {
    let (now, resolver) = (Timestamp::now().as_second(), Arc::new(ServingCertResolver::default()));
    let mut generations = Generations::default();
    generations.renew(NAME, None, now, 86_400).unwrap();
    resolver.set_certificate(generations.select_serving(now).unwrap()).unwrap();
    let (trusted, other) = (generate_ca(), generate_ca());
    let acceptor = resolver.create_acceptor(Some(&trusted.pem())).unwrap();

    for (issuer, is_accepted) in [(Some(&trusted), true), (Some(&other), false), (None, false)] {
        let (client_stream, server_stream) = tokio::io::duplex(1 << 16);
        let connected = create_connector(&generations.build_ca_bundle(), issuer)
            .connect(NAME.try_into().unwrap(), client_stream);
        let (_client, accepted) = tokio::join!(connected, acceptor.accept(server_stream));
        assert_eq!(accepted.is_ok(), is_accepted);
    }
    assert!(resolver.create_acceptor(Some("words")).is_err());
}
