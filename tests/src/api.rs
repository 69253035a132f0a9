//! An API server client for untyped JSON objects, without kubectl's start-up cost.

use std::time::Duration;

use anyhow::Result;
use futures::{AsyncBufReadExt, TryStreamExt};
use hyper::Request;
use kube::{Client, Config, config::Kubeconfig};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::cluster::{enter_cluster_network, get_cluster_directory};

/// The path of the `security.rancher.io` API group.
pub const PALISADE_API_PATH: &str = "/apis/security.rancher.io/v1alpha1";

const MAX_CREATE_ATTEMPTS: u32 = 100;
const CREATE_RETRY_DELAY: Duration = Duration::from_millis(200);

/// The client. Its Tokio runtime must run in the cluster's network namespace.
#[derive(Clone)]
pub struct Api(Client);

impl Api {
    /// Connects as the administrator, or as `user` impersonated with the group `system:masters`.
    pub async fn connect(user: Option<&str>) -> Result<Self> {
        let kubeconfig = Kubeconfig::read_from(get_cluster_directory().join("kubeconfig"))?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
        if let Some(user) = user {
            config.auth_info.impersonate = Some(user.to_owned());
            config.auth_info.impersonate_groups = Some(vec!["system:masters".to_owned()]);
            // Tests match each write of `user` to a commit, so no request is sent twice.
            config.default_retry = false;
        }
        Ok(Self(config.try_into()?))
    }

    /// Returns the response body of `GET path`.
    pub async fn get_text(&self, path: &str) -> Result<String> {
        Ok(self.0.request_text(Request::get(path).body(Vec::new())?).await?)
    }

    /// Sends a request and returns the response body. `method` is an HTTP method, where `PATCH`
    /// sends a merge patch, or `APPLY` for a server-side apply.
    pub async fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let (method, content_type) = match method {
            "PATCH" => (method, "application/merge-patch+json"),
            "APPLY" => ("PATCH", "application/apply-patch+yaml"),
            _ => (method, "application/json"),
        };
        let request = Request::builder().method(method).uri(path);
        let request =
            request.header("content-type", content_type).body(serde_json::to_vec(body)?)?;
        Ok(self.0.request(request).await?)
    }

    /// Creates `object`. Retries on status 500, which occurs while a webhook's pod restarts.
    pub async fn create(&self, path: &str, object: &Value) -> Result<Value> {
        let is_status_500 = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 500);
        for _ in 1..MAX_CREATE_ATTEMPTS {
            match self.send("POST", path, object).await {
                Err(error) if is_status_500(&error) => tokio::time::sleep(CREATE_RETRY_DELAY).await,
                result => return result,
            }
        }
        self.send("POST", path, object).await
    }

    /// Calls `on_change` with each object under `path`, and again on every change. Returns only on
    /// error.
    pub async fn watch(&self, path: &str, mut on_change: impl FnMut(&Value)) -> Result<()> {
        let mut resource_version = String::new();
        loop {
            let request =
                Request::get(format!("{path}?watch=1&resourceVersion={resource_version}"));
            let mut lines = self.0.request_stream(request.body(Vec::new())?).await?.lines();
            while let Some(line) = lines.try_next().await? {
                let event: Value = serde_json::from_str(&line)?;
                let object = &event["object"];
                resource_version =
                    object["metadata"]["resourceVersion"].as_str().unwrap_or_default().into();
                if event["type"] != "ERROR" {
                    on_change(object);
                }
            }
        }
    }
}

/// An [`Api`] with its own Tokio runtime, for use on the thread that created it.
pub struct BlockingApi {
    api: Api,
    runtime: Runtime,
}

impl BlockingApi {
    /// Moves the calling thread into the cluster's network namespace, and connects as `user`.
    pub fn connect(user: &str) -> Result<Self> {
        enter_cluster_network()?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { api: runtime.block_on(Api::connect(Some(user)))?, runtime })
    }

    /// The blocking form of [`Api::send`].
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        self.runtime.block_on(self.api.send(method, path, body))
    }
}
