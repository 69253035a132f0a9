//! A JSON service for ClusterPolicies to call. The service runs as a pod, and logs each request.
//!
//! Port 8443 serves HTTP/2 and HTTP/1.1. Port 8444 serves only HTTP/1.1.

mod routes;

use std::{
    convert::Infallible,
    env,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::{Context, Result};
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use self::routes::State;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let state = Arc::new(State::new(kube::Client::try_default().await?));
    tokio::try_join!(
        serve(8444, build_tls_acceptor(&["http/1.1"])?, &state),
        serve(8443, build_tls_acceptor(&["h2", "http/1.1"])?, &state),
    )?;
    Ok(())
}

/// Client certificates are optional, and must be issued by the service's own CA.
#[expect(deprecated, reason = "ring is the only provider in the build")]
fn build_tls_acceptor(protocols: &[&str]) -> Result<TlsAcceptor> {
    let read_pem = |name| env::var(name).map(String::into_bytes).context(name);
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(&read_pem("CA_CERTIFICATE")?)?)?;
    let client_verifier =
        WebPkiClientVerifier::builder(roots.into()).allow_unauthenticated().build()?;
    let mut config =
        ServerConfig::builder().with_client_cert_verifier(client_verifier).with_single_cert(
            vec![CertificateDer::from_pem_slice(&read_pem("CERTIFICATE")?)?],
            PrivateKeyDer::from_pem_slice(&read_pem("KEY")?)?,
        )?;
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
    Ok(Arc::new(config).into())
}

async fn serve(port: u16, tls: TlsAcceptor, state: &Arc<State>) -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", port)).await?;
    loop {
        let (stream, _) = listener.accept().await?;
        state.connections.fetch_add(1, Relaxed);
        let (tls, state) = (tls.clone(), state.clone());
        tokio::spawn(async move {
            stream.set_nodelay(true)?;
            let stream = tls.accept(stream).await?;
            let has_certificate = stream.get_ref().1.peer_certificates().is_some();
            let service = service_fn(|request| {
                let state = state.clone();
                async move { Ok::<_, Infallible>(state.handle_request(has_certificate, request).await) }
            });
            let server = auto::Builder::new(TokioExecutor::new());
            server.serve_connection(TokioIo::new(stream), service).await
        });
    }
}
