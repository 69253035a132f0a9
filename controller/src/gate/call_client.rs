//! Configures the client for the API calls that policies make.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use kube::{Client, Config};
use palisade_net::egress::{AllowedHost, EgressPolicy};
use palisade_policy_engine::client::{
    self, Credentials, EgressMode, RootCerts, Settings, TokenIssuer, TokenSource,
};

use super::{NAME, READER_ACCOUNT, metrics::Metrics};
use crate::component;

#[derive(clap::Args)]
#[group(id = "calls")]
pub struct Options {
    /// A name, *.domain or address range that policies may call besides Services; may be repeated
    #[arg(long = "allowed-host", value_name = "HOST")]
    allowed_hosts: Vec<AllowedHost>,

    /// The DNS domain of the cluster's Services
    #[arg(long, default_value = "cluster.local")]
    cluster_domain: String,

    /// A file with one token for all called services, instead of a token per service. The API
    /// server must not accept its audience
    #[arg(long)]
    token_file: Option<PathBuf>,

    /// A directory with a subdirectory for each Secret that policies may authenticate with
    #[arg(long)]
    credentials: Option<PathBuf>,

    /// The cluster's CA certificate, which calls without a caBundle trust
    #[arg(long)]
    cluster_ca_file: Option<PathBuf>,

    /// Additional PEM CA certificates for calls without a caBundle
    #[arg(long, env = "PALISADE_CA_BUNDLE", hide_env_values = true)]
    ca_bundle: Option<String>,
}

impl Options {
    pub fn build_egress_policy(&self) -> EgressPolicy {
        EgressPolicy {
            cluster_domain: self.cluster_domain.clone(),
            allowed: self.allowed_hosts.clone(),
        }
    }

    pub fn create_call_client(
        &self,
        client: &Client,
        reader: &Client,
        component::Options { namespace, pod_name, .. }: &component::Options,
        metrics: &Metrics,
    ) -> Result<client::Client> {
        let mut root_certs = RootCerts::default();
        if let Some(file) = &self.cluster_ca_file {
            let pem = fs::read_to_string(file).map_err(Into::into);
            pem.and_then(|pem| root_certs.add(&pem)).with_context(|| file.display().to_string())?;
        }
        if let Some(pem) = &self.ca_bundle {
            root_certs.add(pem).context("gate.caBundle")?;
        }
        let token = match &self.token_file {
            Some(file) => TokenSource::File(file.clone()),
            None => TokenSource::Issuer(
                TokenIssuer::new(client.clone(), namespace, NAME, pod_name).into(),
            ),
        };
        let metrics = metrics.clone();
        Ok(client::Client::new(Settings {
            egress_mode: EgressMode::Restricted {
                policy: self.build_egress_policy(),
                client: client.clone(),
            },
            api_server: Some(reader.clone()),
            credentials: Credentials {
                token: Some(token),
                secrets_directory: self.credentials.clone(),
            },
            root_certs,
            observer: Some(Box::new(move |outcome, duration| {
                metrics.record_call(outcome, duration)
            })),
        }))
    }
}

/// Creates the client with which policies read the cluster.
///
/// The client impersonates the reader account, because the gate's own account can read the serving
/// key.
pub async fn create_reader_client(namespace: &str) -> Result<Client> {
    let mut config = Config::infer().await?;
    config.auth_info.impersonate =
        Some(format!("system:serviceaccount:{namespace}:{READER_ACCOUNT}"));
    config.default_retry = false;
    Ok(config.try_into()?)
}
