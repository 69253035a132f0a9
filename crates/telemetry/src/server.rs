//! Serves `/healthz`, `/readyz` and `/metrics`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::TEXT_FORMAT;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::metrics::Registry;

/// The agent's port is on the node's network, so the resources that a client can use are bounded.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// The checks behind kubelet's probes. An error is the response's text.
pub trait Health: Send + Sync + 'static {
    /// Fails if the process should be restarted.
    fn check_liveness(&self) -> Result<(), &'static str> {
        Ok(())
    }

    /// Fails while the process cannot do its work.
    fn check_readiness(&self) -> Result<(), &'static str>;
}

/// Serves the endpoints until the future is dropped.
pub async fn serve(
    listener: TcpListener,
    registry: Registry,
    health: Arc<dyn Health>,
) -> Result<()> {
    let mut connections = JoinSet::new();
    let mut oldest_first = VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (registry, health) = (registry.clone(), health.clone());
        let service = service_fn(move |request| {
            std::future::ready(build_response(request.uri().path(), &registry, &*health))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(socket), service);
        oldest_first
            .push_back(connections.spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection)));
        // Close the oldest connection, so that idle connections cannot make kubelet's probes fail.
        if oldest_first.len() > MAX_CONNECTIONS
            && let Some(oldest) = oldest_first.pop_front()
        {
            oldest.abort();
        }
        while connections.try_join_next().is_some() {}
    }
}

fn build_response(
    path: &str,
    registry: &Registry,
    health: &dyn Health,
) -> Result<Response<String>> {
    let describe_check = |result| match result {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(message) => (StatusCode::SERVICE_UNAVAILABLE, format!("{message}\n")),
    };
    let (code, body) = match path {
        "/healthz" => describe_check(health.check_liveness()),
        "/readyz" => describe_check(health.check_liveness().and(health.check_readiness())),
        "/metrics" => (StatusCode::OK, registry.encode_text()?),
        _ => (StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n".into()),
    };
    Ok(Response::builder().status(code).header(CONTENT_TYPE, TEXT_FORMAT).body(body)?)
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use opentelemetry_sdk::Resource;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    struct Starting;

    impl Health for Starting {
        fn check_readiness(&self) -> Result<(), &'static str> {
            Err("starting")
        }
    }

    async fn send_request(address: SocketAddr, path: &str) -> Result<String> {
        let (mut stream, mut response) = (TcpStream::connect(address).await?, String::new());
        stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: test\r\n\r\n").as_bytes()).await?;
        stream.read_to_string(&mut response).await?;
        Ok(response)
    }

    #[tokio::test]
    async fn serves_every_endpoint_while_idle_connections_exceed_the_limit() -> Result<()> {
        let registry = Registry::new("test", "test", Resource::builder_empty().build(), 1)?;
        registry.add_gauge("pods", "Help").set(2);
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        tokio::spawn(serve(listener, registry, Arc::new(Starting)));
        let mut idle_connections = Vec::new();
        for _ in 0..=MAX_CONNECTIONS {
            idle_connections.push(TcpStream::connect(address).await?);
        }
        for (path, status, text) in [
            ("/healthz", 200, "ok\n"),
            ("/readyz", 503, "starting\n"),
            ("/metrics", 200, "test_pods 2\n"),
            ("/", 404, "/metrics\n"),
        ] {
            let response = send_request(address, path).await?;
            assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{path}: {response}");
            assert!(response.contains(text), "{path}: {response}");
        }
        Ok(())
    }
}
