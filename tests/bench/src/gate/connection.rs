//! A single TLS connection with minimal client overhead, for accurate timing.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Request,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use palisade_tests::tls::build_client_config;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub struct PreparedRequest(Request<Full<Bytes>>);

impl PreparedRequest {
    pub fn get(host: &str, path: &str) -> Self {
        Self(
            Request::get(format!("https://{host}{path}"))
                .body(Full::default())
                .expect("a valid URL"),
        )
    }

    pub fn post(path: &str, json: String) -> Self {
        let request =
            Request::post(format!("{path}?timeout=10s")).header("content-type", "application/json");
        Self(request.body(json.into()).expect("a valid path"))
    }
}

pub enum Connection {
    /// The protocol that the API server uses for a webhook's Service.
    Http1(http1::SendRequest<Full<Bytes>>),
    /// The protocol that the gate uses for a service that supports HTTP/2.
    Http2(http2::SendRequest<Full<Bytes>>),
}

impl Connection {
    pub async fn open(
        address: &str,
        server_name: &str,
        ca_pem: &str,
        is_http2: bool,
    ) -> Result<Self> {
        let mut config = build_client_config(ca_pem);
        config.alpn_protocols = vec![if is_http2 { "h2" } else { "http/1.1" }.into()];
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let tls = TlsConnector::from(Arc::new(config));
        let stream = TokioIo::new(tls.connect(server_name.to_owned().try_into()?, stream).await?);
        Ok(if is_http2 {
            let (sender, driver) = http2::handshake(TokioExecutor::new(), stream).await?;
            tokio::spawn(driver);
            Self::Http2(sender)
        } else {
            let (sender, driver) = http1::handshake(stream).await?;
            tokio::spawn(driver);
            Self::Http1(sender)
        })
    }

    pub async fn send(&mut self, PreparedRequest(request): &PreparedRequest) -> Result<String> {
        let response = match self {
            Self::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(request.clone()).await?
            }
            Self::Http2(sender) => sender.send_request(request.clone()).await?,
        };
        Ok(String::from_utf8(response.collect().await?.to_bytes().into())?)
    }

    /// Sends `review`, and fails unless the response allows it with no warning.
    pub async fn expect_allowed(&mut self, review: &PreparedRequest) -> Result<()> {
        let response = self.send(review).await?;
        ensure!(
            response.contains(r#""allowed":true"#) && !response.contains("policy "),
            "expected an allowed response with no warning, got {response}"
        );
        Ok(())
    }

    pub async fn fetch_number(&mut self, request: &PreparedRequest) -> Result<u64> {
        Ok(self.send(request).await?.parse()?)
    }
}
