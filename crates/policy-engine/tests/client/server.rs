//! A loopback HTTP server that replies through a test's handler and records each request.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{RootCertStore, ServerConfig, server::WebPkiClientVerifier};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
};
use tokio_rustls::TlsAcceptor;

pub type Reply = Response<BoxBody<Bytes, Infallible>>;

pub fn build_reply(status: u16, body: impl Into<Bytes>) -> Reply {
    Response::builder().status(status).body(Full::new(body.into()).boxed()).unwrap()
}

pub struct TestCa(CertifiedIssuer<'static, KeyPair>);

impl TestCa {
    pub fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue_certificate(&self, name: &str) -> (rcgen::Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        (CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &self.0).unwrap(), key)
    }

    #[expect(deprecated, reason = "ring is the only provider in the build")]
    pub fn build_acceptor(
        &self,
        name: &str,
        protocol: &str,
        requires_client_cert: bool,
    ) -> Option<TlsAcceptor> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let client_verifier = match requires_client_cert {
            true => WebPkiClientVerifier::builder(roots.into()).build().unwrap(),
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let (certificate, key) = self.issue_certificate(name);
        let config = ServerConfig::builder().with_client_cert_verifier(client_verifier);
        let key = key.serialize_der().try_into().unwrap();
        let mut config = config.with_single_cert(vec![certificate.into()], key).unwrap();
        config.alpn_protocols = vec![protocol.into()];
        Some(Arc::new(config).into())
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A request and its peer address.
pub type RecordedRequest = (Request<Bytes>, SocketAddr);

pub struct Server {
    pub port: u16,
    scheme: &'static str,
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
}

impl Server {
    /// `handler` receives each request's path and zero-based index.
    pub async fn start<F: Future<Output = Reply> + Send + 'static>(
        tls: Option<TlsAcceptor>,
        handler: impl Fn(String, usize) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self {
            port: listener.local_addr().unwrap().port(),
            scheme: if tls.is_some() { "https" } else { "http" },
            requests: Arc::default(),
        };
        let requests = server.requests.clone();
        tokio::spawn(async move {
            while let Ok((stream, peer)) = listener.accept().await {
                let stream: Box<dyn Stream> = match &tls {
                    None => Box::new(stream),
                    Some(tls) => match tls.accept(stream).await {
                        Ok(stream) => Box::new(stream),
                        Err(_) => continue,
                    },
                };
                let (requests, handler) = (requests.clone(), handler.clone());
                let service = service_fn(move |request: Request<Incoming>| {
                    let (requests, handler) = (requests.clone(), handler.clone());
                    async move {
                        let (head, body) = request.into_parts();
                        let request = Request::from_parts(head, body.collect().await?.to_bytes());
                        let reply =
                            handler(request.uri().path().into(), requests.lock().unwrap().len());
                        requests.lock().unwrap().push((request, peer));
                        Ok::<_, hyper::Error>(reply.await)
                    }
                });
                let server = auto::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service).into_owned());
            }
        });
        server
    }

    /// Starts a server that replies to each request with the number of earlier requests.
    pub async fn start_counter(tls: Option<TlsAcceptor>) -> Self {
        Self::start(
            tls,
            |_, request_index| async move { build_reply(200, request_index.to_string()) },
        )
        .await
    }

    pub fn get_url(&self, host: &str, path: &str) -> String {
        format!("{}://{host}:{}{path}", self.scheme, self.port)
    }

    pub fn get_loopback_url(&self, path: &str) -> String {
        self.get_url("127.0.0.1", path)
    }

    pub fn get_requests(&self) -> Vec<RecordedRequest> {
        self.requests.lock().unwrap().clone()
    }

    pub fn get_authorization_headers(&self) -> Vec<String> {
        let get_header = |(request, _): &RecordedRequest| {
            request
                .headers()
                .get("authorization")
                .map_or("", |value| value.to_str().unwrap())
                .to_owned()
        };
        self.get_requests().iter().map(get_header).collect()
    }
}
