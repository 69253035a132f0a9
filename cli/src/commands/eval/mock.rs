//! Serves a policy's API calls from the `--mock` file.

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use palisade_api::gate::Method;
use palisade_policy_engine::{ApiCallClient, Call, CallError, Json, Pattern};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{catalog::GroupKind, request::Object};

const MOCKED_KINDS: [GroupKind; 3] =
    [("", "ConfigMap"), ("", "Namespace"), ("apiextensions.k8s.io", "CustomResourceDefinition")];

#[derive(Default)]
pub struct MockClient {
    calls: Vec<MockCall>,
    /// The ConfigMaps, Namespaces and CustomResourceDefinitions of the simulated cluster.
    pub objects: Vec<Object>,
    /// The error for the first call without a mock response. An `apiCall.default` would otherwise
    /// hide the omission.
    pub first_unmatched_call: OnceLock<String>,
}

struct MockCall {
    url: Pattern,
    method: Option<Method>,
    body: Option<Value>,
    reply: Result<Json, CallError>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "calls, a ConfigMap or a Namespace")]
struct RawMockFile {
    calls: Vec<RawMockCall>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a url, and a response or an error")]
struct RawMockCall {
    url: String,
    method: Option<Method>,
    body: Option<Value>,
    response: Option<Json>,
    error: Option<String>,
}

impl MockClient {
    pub fn new(documents: Vec<Value>, namespace: &str) -> Result<Self> {
        let message = "the file contains no document; write `calls: []` for no calls";
        ensure!(!documents.is_empty(), message);
        let mut mock = Self::default();
        for document in documents {
            if document.get("kind").is_some() {
                let object = Object::new(document, namespace)?;
                ensure!(
                    MOCKED_KINDS.contains(&object.get_group_kind()),
                    "{}: expected a ConfigMap, a Namespace or a CustomResourceDefinition; put \
                     any other object under calls, as the response for its API path",
                    object.format_ref()
                );
                mock.objects.push(object);
                continue;
            }
            let RawMockFile { calls } = palisade_api::from_json(&document)?;
            for (index, mock_call) in calls.into_iter().enumerate() {
                mock.calls
                    .push(MockCall::new(mock_call).with_context(|| format!("calls[{index}]"))?);
            }
        }
        Ok(mock)
    }
}

impl MockCall {
    fn new(RawMockCall { url, method, body, response, error }: RawMockCall) -> Result<Self> {
        ensure!(response.is_some() != error.is_some(), "set either response or error");
        let reply = response.ok_or(CallError(error.unwrap_or_default()));
        Ok(Self { url: Pattern::new(&url)?, method, body, reply })
    }
}

impl ApiCallClient for MockClient {
    async fn call(&self, call: Call, _: Instant) -> Result<Json, CallError> {
        let url = call.url.to_string();
        let body = call.body.as_ref().and_then(|body| serde_json::from_slice::<Value>(body).ok());
        let mock_call = self.calls.iter().find(|mock_call| {
            mock_call.url.matches(&url)
                && mock_call.method.is_none_or(|method| method == call.method)
                && (mock_call.body.is_none() || mock_call.body == body)
        });
        mock_call.map(|mock_call| mock_call.reply.clone()).unwrap_or_else(|| {
            let call = body.map_or(format!("GET {url}"), |body| format!("POST {url} with {body}"));
            self.first_unmatched_call
                .get_or_init(|| format!("the mock has no response to {call}; add it under calls"));
            Err(CallError("the mock has no response".to_owned()))
        })
    }

    async fn get_config_map(
        &self,
        namespace: &str,
        name: &str,
        _: Instant,
    ) -> Result<Json, CallError> {
        let found =
            self.objects.iter().find(|object| object.key() == ["ConfigMap", namespace, name]);
        let found = found.ok_or_else(|| {
            let message = format!("the mock has no ConfigMap {namespace}/{name}; add it");
            CallError(self.first_unmatched_call.get_or_init(|| message).clone())
        })?;
        Json::deserialize(&found.json).map_err(|error| CallError(error.to_string()))
    }
}
