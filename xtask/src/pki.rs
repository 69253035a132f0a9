//! The CA of a test cluster, and CAs for single tests.

use std::path::Path;

use anyhow::Result;
use fs_err as fs;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
};

const CLUSTER_CA_NAME: &str = "palisade-lab";

/// A self-signed CA with its private key. All keys are ECDSA P-256.
pub struct CertificateAuthority {
    issuer: Issuer<'static, KeyPair>,
    /// The CA certificate, in PEM.
    pub pem: String,
}

/// The user or server that a certificate identifies.
#[derive(Clone, Copy, Default)]
pub struct Subject<'a> {
    /// The common name, which Kubernetes reads as the user name.
    pub name: &'a str,
    /// The organization, which Kubernetes reads as the user's group.
    pub group: Option<&'a str>,
    /// The DNS names and IP addresses of a server.
    pub alt_names: &'a [&'a str],
}

impl<'a> Subject<'a> {
    /// A user with no group.
    pub fn user(name: &'a str) -> Self {
        Self { name, ..Self::default() }
    }

    /// A user in the group `system:masters`.
    pub fn administrator(name: &'a str) -> Self {
        Self { group: Some("system:masters"), ..Self::user(name) }
    }

    /// A server with the DNS names and IP addresses `alt_names`.
    pub fn server(alt_names: &'a [&'a str]) -> Self {
        Self { alt_names, ..Self::user("test server") }
    }

    fn build_parameters(self) -> CertificateParams {
        let alt_names: Vec<_> = self.alt_names.iter().map(|name| name.to_string()).collect();
        let mut parameters = CertificateParams::new(alt_names).expect("alt_names should be ASCII");
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::CommonName, self.name);
        if let Some(group) = self.group {
            parameters.distinguished_name.push(DnType::OrganizationName, group);
        }
        parameters
    }
}

impl CertificateAuthority {
    /// Generates a CA that nothing trusts yet.
    pub fn generate() -> Self {
        Self::generate_named("test CA")
    }

    /// Generates a cluster's CA, and writes `ca.crt` and `ca.key` into `cluster_directory`.
    pub(crate) fn create(cluster_directory: &Path) -> Result<Self> {
        let ca = Self::generate_named(CLUSTER_CA_NAME);
        fs::write(cluster_directory.join("ca.crt"), &ca.pem)?;
        fs::write(cluster_directory.join("ca.key"), ca.issuer.key().serialize_pem())?;
        Ok(ca)
    }

    /// Loads the CA of the cluster in `cluster_directory`. It signed the API server's certificate,
    /// and the API server trusts it for client certificates.
    pub fn load(cluster_directory: &Path) -> Result<Self> {
        let key = KeyPair::from_pem(&fs::read_to_string(cluster_directory.join("ca.key"))?)?;
        Ok(Self {
            issuer: Issuer::new(build_ca_parameters(CLUSTER_CA_NAME), key),
            pem: fs::read_to_string(cluster_directory.join("ca.crt"))?,
        })
    }

    /// Issues a certificate for a new key. Returns the certificate and the key, in PEM.
    pub fn issue(&self, subject: Subject) -> (String, String) {
        let (key, mut parameters) = (generate_key(), subject.build_parameters());
        parameters.use_authority_key_identifier_extension = true;
        let certificate = parameters.signed_by(&key, &self.issuer).expect("signing should succeed");
        (certificate.pem(), key.serialize_pem())
    }

    fn generate_named(name: &str) -> Self {
        let (key, parameters) = (generate_key(), build_ca_parameters(name));
        let pem = parameters.self_signed(&key).expect("signing should succeed").pem();
        Self { issuer: Issuer::new(parameters, key), pem }
    }
}

fn generate_key() -> KeyPair {
    KeyPair::generate().expect("the random number generator should work")
}

fn build_ca_parameters(name: &str) -> CertificateParams {
    let mut parameters = Subject::user(name).build_parameters();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters
}
