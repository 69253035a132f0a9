//! An in-process mock of the API server that sends scripted replies and records requests.

use std::{
    collections::VecDeque,
    future::pending,
    sync::{Arc, Mutex},
};

use hyper::http::request::Parts;
use kube::Client;
use serde_json::{Value, json};

use crate::k8s::mock_api::{MockResponse, create_client};

pub enum Reply {
    Object(Value),
    /// Returns the request's body, as the API server does for a create or an update.
    Echo,
    Error(u16, &'static str),
    /// A 403 whose cause is `NamespaceTerminating`.
    NamespaceTerminating,
    Never,
}

pub const NOT_FOUND: Reply = Reply::Error(404, "NotFound");

/// A request, as its method and path, and its JSON body.
pub type RecordedRequest = (String, Value);

#[derive(Clone, Default)]
pub struct MockApi {
    replies: Arc<Mutex<VecDeque<Reply>>>,
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
}

impl MockApi {
    pub fn set_replies(&self, replies: impl IntoIterator<Item = Reply>) {
        *self.replies.lock().unwrap() = replies.into_iter().collect();
    }

    pub fn take_requests(&self) -> Vec<RecordedRequest> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    pub fn create_client(&self) -> Client {
        let api = self.clone();
        create_client(move |head, body| api.clone().handle_request(head, body))
    }

    async fn handle_request(self, head: Parts, body: Value) -> MockResponse {
        let request_line = format!("{} {}", head.method, head.uri.path());
        let reply = self.replies.lock().unwrap().pop_front();
        let reply = reply.unwrap_or_else(|| panic!("unexpected request {request_line}"));
        self.requests.lock().unwrap().push((request_line, body.clone()));

        let (code, body) = match reply {
            Reply::Object(object) => (200, object),
            Reply::Echo => (200, body),
            Reply::Error(code, reason) => (code, build_error_status(code, reason)),
            Reply::NamespaceTerminating => {
                let mut status = build_error_status(403, "Forbidden");
                status["details"] = json!({"causes": [{"reason": "NamespaceTerminating"}]});
                (403, status)
            }
            Reply::Never => pending().await,
        };
        (code, body.to_string())
    }
}

fn build_error_status(code: u16, reason: &str) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason})
}
