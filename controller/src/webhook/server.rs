//! Serves HTTP/1 and HTTP/2 connections over TLS.

use std::{error::Error, net::SocketAddr, pin::pin, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use hyper::{
    Request, Response,
    body::{Body, Incoming},
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

type BoxError = Box<dyn Error + Send + Sync>;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const PING_INTERVAL: Duration = Duration::from_secs(20);

/// Listens on `port` of every address, over IPv4 and, if the kernel supports it, IPv6.
pub async fn listen(port: u16) -> Result<TcpListener> {
    let addresses = [SocketAddr::from(([0u16; 8], port)), SocketAddr::from(([0u8; 4], port))];
    TcpListener::bind(&addresses[..]).await.with_context(|| format!("listening on port {port}"))
}

/// Serves until `stop` is cancelled, then completes the requests in flight and returns. Dropping
/// the future closes every connection.
///
/// Each request has the peer's [`SocketAddr`] as an extension.
pub async fn serve<S, B>(
    listener: TcpListener,
    tls: TlsAcceptor,
    service: S,
    stop: CancellationToken,
) -> Result<()>
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    let mut connections = JoinSet::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        while connections.try_join_next().is_some() {}
        let (stream, peer) = match accepted {
            Ok(accepted) => accepted,
            // The likely cause is the file descriptor limit, which clears as connections close.
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (service, tls, stop) = (service.clone(), tls.clone(), stop.child_token());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer);
            service.call(request)
        });
        let serve_connection = async move {
            stream.set_nodelay(true)?;
            let stream = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??;
            let mut builder = auto::Builder::new(TokioExecutor::new());
            builder.http1().timer(TokioTimer::new());
            builder.http2().timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL);
            let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
            if let Some(result) = stop.run_until_cancelled(connection.as_mut()).await {
                return result;
            }
            connection.as_mut().graceful_shutdown();
            connection.await
        };
        connections.spawn(async move {
            if let Err(error) = serve_connection.await {
                debug!(%peer, %error, "a connection failed");
            }
        });
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
    Ok(())
}
