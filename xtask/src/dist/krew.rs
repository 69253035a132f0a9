//! The manifest from which krew installs the kubectl plugin.

use serde_json::json;

use super::VERSION;
use crate::workspace::{Architecture, PLUGIN};

pub struct Download {
    pub architecture: Architecture,
    pub url: String,
    pub sha256: String,
}

/// Renders the manifest as JSON, which krew parses as YAML.
pub fn render_manifest(downloads: &[Download]) -> String {
    let platforms = downloads.iter().map(|download| {
        json!({
            "selector": {"matchLabels": {"os": "linux", "arch": download.architecture.name()}},
            "uri": download.url,
            "sha256": download.sha256,
            "files": [{"from": PLUGIN, "to": "."}, {"from": "LICENSE", "to": "."}],
            "bin": PLUGIN,
        })
    });
    let manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "palisade"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Decide what may run in your containers",
            "platforms": Vec::from_iter(platforms),
        },
    });
    format!("{manifest:#}\n")
}
