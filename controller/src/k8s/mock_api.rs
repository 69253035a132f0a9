//! An in-process mock of the API server. It opens no socket, so tests can pause Tokio's clock.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use hyper::{Request, Response, http::request::Parts};
use kube::{Client, client::Body};
use serde_json::{Value, json};
use tower_service::Service;

/// The status code and the body of a response.
pub type MockResponse = (u16, String);

struct MockService(Arc<dyn Fn(Parts, Value) -> BoxFuture<'static, MockResponse> + Send + Sync>);

impl Service<Request<Body>> for MockService {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let handler = self.0.clone();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect_bytes().await.unwrap());
            let (code, body) = handler(head, body.unwrap_or_default()).await;
            Ok(Response::builder().status(code).body(Body::from(body.into_bytes())).unwrap())
        })
    }
}

/// Creates a client whose requests go to `handler`, with their JSON body or `null`.
pub fn create_client<F>(handler: impl Fn(Parts, Value) -> F + Send + Sync + 'static) -> Client
where
    F: Future<Output = MockResponse> + Send + 'static,
{
    Client::new(MockService(Arc::new(move |head, body| Box::pin(handler(head, body)))), "default")
}

/// Builds the `Status` object of an error with this HTTP status `code`.
pub fn build_status(code: u16) -> Value {
    let reason = match code {
        403 => "Forbidden",
        404 => "NotFound",
        409 => "Conflict",
        410 => "Expired",
        _ => "InternalError",
    };
    json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason})
}

/// Builds an error response with this HTTP status `code`.
pub fn build_error(code: u16) -> MockResponse {
    (code, build_status(code).to_string())
}
