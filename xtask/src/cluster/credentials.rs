//! The certificates, keys and kubeconfig files of the cluster's daemons and users.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::node::Node;
use crate::files;
use crate::pki::{CertificateAuthority, Subject};

pub const API_SERVER_PORT: u16 = 6443;

/// Writes `NAME.crt`, `NAME.key`, `ca.crt` and a `NAME.kubeconfig` that uses them into `dir`.
pub fn write(ca: &CertificateAuthority, dir: &Path, name: &str, subject: Subject) -> Result<()> {
    let (certificate, key) = ca.issue(subject);
    files::write(&dir.join("ca.crt"), &ca.pem)?;
    files::write(&dir.join(format!("{name}.crt")), certificate)?;
    files::write(&dir.join(format!("{name}.key")), key)?;
    files::write(&dir.join(format!("{name}.kubeconfig")), render_kubeconfig(Path::new(""), name))
}

/// Renders a kubeconfig for the user `name`, whose certificate and key are in `dir`.
pub fn render_kubeconfig(dir: &Path, name: &str) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
        "clusters": [{"name": "lab", "cluster": {
            "server": format!("https://{}:{API_SERVER_PORT}", Node::Host.address()),
            "certificate-authority": dir.join("ca.crt"),
        }}],
        "users": [{"name": name, "user": {
            "client-certificate": dir.join(format!("{name}.crt")),
            "client-key": dir.join(format!("{name}.key")),
        }}],
    });
    format!("{config:#}\n")
}
