//! Makes a policy's API calls from the client machine.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use clap::Args;
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use palisade_policy_engine::{
    ApiCallClient, Call, CallError, Json, Target,
    client::{Client, Credentials, Settings, TokenSource},
};
use tokio::{sync::OnceCell, time::Instant};

use crate::client::{Cluster, ConnectionArgs};

const NAMESPACE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct CredentialArgs {
    /// A file with the bearer token for calls that use token authentication. Without it, no token
    /// is sent
    #[arg(long, value_name = "FILE", conflicts_with = "mock")]
    token_file: Option<PathBuf>,
    /// A directory with one subdirectory for each Secret that basic or mTLS authentication uses,
    /// and one file for each key
    #[arg(long, value_name = "DIRECTORY", conflicts_with = "mock")]
    secrets: Option<PathBuf>,
}

pub struct LiveClient<'a> {
    services: Client,
    connection: &'a ConnectionArgs,
    /// The kubeconfig is read only if a policy needs the API server.
    cluster: OnceCell<Result<(kube::Client, Client), CallError>>,
}

impl<'a> LiveClient<'a> {
    pub fn new(connection: &'a ConnectionArgs, args: &CredentialArgs) -> Self {
        let credentials = Credentials {
            token: args.token_file.clone().map(TokenSource::File),
            secrets_directory: args.secrets.clone(),
        };
        let services = Client::new(Settings { credentials, ..Settings::default() });
        Self { services, connection, cluster: OnceCell::new() }
    }

    /// Returns `None` if no cluster is configured or the request fails.
    pub async fn fetch_namespace_labels(&self, name: &str) -> Option<BTreeMap<String, String>> {
        let namespaces = Api::<Namespace>::all(self.get_cluster_clients().await.ok()?.0.clone());
        let namespace = tokio::time::timeout(NAMESPACE_TIMEOUT, namespaces.get(name)).await;
        namespace.ok()?.ok()?.metadata.labels
    }

    async fn get_cluster_clients(&self) -> Result<&(kube::Client, Client), CallError> {
        let connect = || async {
            let cluster = Cluster::connect(self.connection).await;
            let client = cluster
                .map_err(|error| CallError(format!("{error}; pass --kubeconfig or --mock")))?
                .client;
            let api_server = Some(client.clone());
            Ok((client, Client::new(Settings { api_server, ..Settings::default() })))
        };
        self.cluster.get_or_init(connect).await.as_ref().map_err(CallError::clone)
    }
}

impl ApiCallClient for LiveClient<'_> {
    async fn call(&self, call: Call, deadline: Instant) -> Result<Json, CallError> {
        match call.target {
            Target::ApiServer => self.get_cluster_clients().await?.1.call(call, deadline).await,
            Target::Service { .. } => self.services.call(call, deadline).await,
        }
    }

    async fn get_config_map(
        &self,
        namespace: &str,
        name: &str,
        deadline: Instant,
    ) -> Result<Json, CallError> {
        self.get_cluster_clients().await?.1.get_config_map(namespace, name, deadline).await
    }
}
