//! The object that the audit benchmarks write.

use serde_json::{Value, json};

/// Builds a typical ConfigMap of about 500 bytes. Each `revision` has different data.
pub fn build_config_map(namespace: &str, name: &str, revision: usize) -> Value {
    let settings = "listen: 0.0.0.0:8080\nlog_level: info\ntimeout: 30s\nretries: 3\n".repeat(3);
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "labels": {"app.kubernetes.io/name": name, "app.kubernetes.io/part-of": "shop"},
        },
        "data": {"revision": revision.to_string(), "settings.yaml": settings},
    })
}
