//! The service's routes. Every path outside `/open` requires the gate's token.

use std::{
    convert::Infallible,
    future::pending,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    HeaderMap, Request, Response,
    body::{Frame, Incoming},
    header::{AUTHORIZATION, CONTENT_TYPE, LOCATION},
};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, api::PostParams};
use serde_json::{Value, json};
use tokio::sync::Notify;

const GATE_USERNAME: &str = "system:serviceaccount:palisade-system:palisade-gate";

type HttpResponse = Response<BoxBody<Bytes, Infallible>>;

pub struct State {
    client: kube::Client,
    pub connections: AtomicU64,
    call_count: AtomicU64,
    released: Notify,
}

impl State {
    pub fn new(client: kube::Client) -> Self {
        Self { client, connections: 0.into(), call_count: 0.into(), released: Notify::new() }
    }

    pub async fn handle_request(
        &self,
        has_certificate: bool,
        request: Request<Incoming>,
    ) -> HttpResponse {
        if !request.uri().path().starts_with("/open/") {
            println!("{} {}", request.method(), request.uri());
            if let Err(error) = self.authenticate(request.headers()).await {
                return build_response(401, format!("{error:#}"));
            }
        }
        let result = self.route(has_certificate, request).await;
        result.unwrap_or_else(|error| build_response(400, format!("{error:#}")))
    }

    async fn authenticate(&self, headers: &HeaderMap) -> Result<()> {
        let header =
            headers.get(AUTHORIZATION).context("missing Authorization header")?.to_str()?;
        let own_audience = format!("service.{}.svc", self.client.default_namespace());
        let spec = TokenReviewSpec {
            token: header.strip_prefix("Bearer ").map(str::to_owned),
            audiences: Some(vec![own_audience]),
        };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await?;
        let caller = review.status.and_then(|status| status.user?.username);
        ensure!(
            caller.as_deref() == Some(GATE_USERNAME),
            "expected the caller {GATE_USERNAME}, got {caller:?}"
        );
        Ok(())
    }

    async fn route(
        &self,
        has_certificate: bool,
        request: Request<Incoming>,
    ) -> Result<HttpResponse> {
        let (parts, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let body: Value = if body.is_empty() {
            Value::Null
        } else {
            let content_type = parts.headers.get(CONTENT_TYPE);
            ensure!(
                content_type.is_some_and(|value| value == "application/json"),
                "expected Content-Type application/json, got {content_type:?}"
            );
            serde_json::from_slice(&body)?
        };
        let path = parts.uri.path().trim_start_matches("/open");
        let segments: Vec<_> = path.split('/').skip(1).collect();
        let json = match segments[..] {
            ["check"] => json!(parts.uri.query() == Some("sa=deployer")),
            ["validateImages"] => {
                scan_images(body["images"].as_array().context("the body has no `images` array")?)
            }
            ["tickets", id] => {
                let is_for_web =
                    parts.uri.query().is_some_and(|query| query.ends_with("policy=web"));
                json!({"status": if id == "SEC-1" && is_for_web { "approved" } else { "open" }})
            }
            ["echo", ..] => {
                let headers = parts.headers.iter();
                let headers = headers.map(|(name, value)| (name.as_str(), value.to_str().ok()));
                json!({
                    "method": parts.method.as_str(),
                    "path": parts.uri.path(),
                    "query": parts.uri.query().unwrap_or_default(),
                    "headers": Value::from_iter(headers),
                    "body": body,
                    "hasCertificate": has_certificate,
                })
            }
            ["connections"] => json!(self.connections.load(Relaxed)),
            ["held"] => {
                self.released.notified().await;
                json!("released")
            }
            ["release"] => {
                self.released.notify_waiters();
                json!("done")
            }
            ["count", milliseconds] => {
                let count = self.call_count.fetch_add(1, Relaxed) + 1;
                tokio::time::sleep(Duration::from_millis(milliseconds.parse()?)).await;
                json!(count)
            }
            ["chunked"] => {
                return Ok(build_streaming_response(
                    [r#"{"sa"#, r#"id": "hel"#, r#"lo"}"#].into_iter(),
                ));
            }
            ["endless"] => {
                return Ok(build_streaming_response(std::iter::repeat(" ".repeat(1 << 16))));
            }
            ["slow"] => pending().await,
            ["text"] => return Ok(build_response(200, "<html>private words</html>".into())),
            ["broken"] => return Ok(build_response(500, r#""private words""#.into())),
            ["redirect"] => {
                let mut redirect = build_response(302, String::new());
                redirect.headers_mut().insert(LOCATION, "/echo/redirected".parse()?);
                return Ok(redirect);
            }
            _ => return Ok(build_response(404, String::new())),
        };
        Ok(build_response(200, json.to_string()))
    }
}

/// Reports an image as failed if its name contains `vulnerable`.
fn scan_images(images: &[Value]) -> Value {
    let items = images.iter().map(|image| {
        let is_vulnerable = image.as_str().is_none_or(|name| name.contains("vulnerable"));
        json!({"image": image, "status": if is_vulnerable { "failed" } else { "passed" }})
    });
    json!({"items": Value::from_iter(items)})
}

fn build_response(status: u16, body: String) -> HttpResponse {
    let builder = Response::builder().status(status);
    builder.body(BodyExt::boxed(Full::from(body))).expect("the status is valid")
}

fn build_streaming_response(
    chunks: impl Iterator<Item: Into<Bytes>> + Send + Sync + 'static,
) -> HttpResponse {
    let frames = stream::iter(chunks).map(|chunk| Ok(Frame::data(chunk.into())));
    Response::new(BodyExt::boxed(StreamBody::new(frames)))
}
