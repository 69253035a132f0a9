//! The server side of an admission webhook.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, Response, StatusCode, Uri, Version,
    body::Incoming,
    header::{CONNECTION, CONTENT_TYPE},
    service::service_fn,
};
use kube::core::{
    DynamicObject,
    admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use tokio::{net::TcpListener, time::sleep};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::server::serve;

/// How long a webhook is served after SIGTERM, while the Service stops routing to this pod.
pub const DRAIN_PERIOD: Duration = Duration::from_secs(3);

/// A review contains two objects, and the API server limits each to 3 MiB.
const MAX_REVIEW_BYTES: usize = 7 << 20;

/// The error for a valid review that cannot be evaluated, so that the API server applies the
/// webhook's failure policy. It is sent as HTTP 500, the only status whose body the API server
/// shows to the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoVerdict(pub String);

/// Responds to each review with the JSON that `handler` returns for the peer's address, the URL and
/// the body. Once `terminated` is cancelled, drains the connections and returns without losing a
/// review.
///
/// The API server does not retry a review that it sent on a connection while that connection was
/// closing. For [`DRAIN_PERIOD`], each HTTP/1 response therefore carries `Connection: close`, so
/// that only idle connections remain to be closed.
pub async fn serve_reviews<A, F>(
    listener: TcpListener,
    tls: TlsAcceptor,
    handler: A,
    terminated: CancellationToken,
) -> Result<()>
where
    A: Fn(IpAddr, Uri, Bytes) -> F + Clone + Send + Sync + 'static,
    F: Future<Output = Result<Vec<u8>>> + Send + 'static,
{
    let draining = terminated.clone();
    let service = service_fn(move |request: Request<Incoming>| {
        let handler = handler.clone();
        let should_close = draining.is_cancelled() && request.version() < Version::HTTP_2;
        async move {
            let (head, body) = request.into_parts();
            let handled = async move {
                let body = Limited::new(body, MAX_REVIEW_BYTES).collect().await;
                let body = body.map_err(|error| anyhow!("reading the review: {error}"))?;
                let peer = head
                    .extensions
                    .get::<SocketAddr>()
                    .context("the request has no peer address")?;
                handler(peer.ip(), head.uri, body.to_bytes()).await
            };
            let (status, content_type, body) = match handled.await {
                Ok(json) => (StatusCode::OK, "application/json", json),
                Err(error) if error.is::<NoVerdict>() => {
                    (StatusCode::INTERNAL_SERVER_ERROR, "text/plain", error.to_string().into())
                }
                Err(error) => (StatusCode::BAD_REQUEST, "text/plain", format!("{error:#}").into()),
            };
            let mut response =
                Response::builder().status(status).header(CONTENT_TYPE, content_type);
            if should_close {
                response = response.header(CONNECTION, "close");
            }
            response.body(Full::new(Bytes::from(body)))
        }
    });
    let stop = CancellationToken::new();
    let drained = async {
        terminated.cancelled().await;
        sleep(DRAIN_PERIOD).await;
        stop.cancel();
    };
    tokio::join!(serve(listener, tls, service, stop.clone()), drained).0
}

/// Parses `body` as an AdmissionReview, and serializes the response that `validate` returns for its
/// request.
pub async fn handle_review<F: Future<Output = AdmissionResponse>>(
    body: Bytes,
    validate: impl FnOnce(AdmissionRequest<DynamicObject>) -> F,
) -> Result<Vec<u8>> {
    let review: AdmissionReview<DynamicObject> =
        serde_json::from_slice(&body).context("the body is not an AdmissionReview")?;
    Ok(serde_json::to_vec(&validate(review.try_into()?).await.into_review())?)
}
