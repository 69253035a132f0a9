//! Runs the program `gate-service` as a pod behind a Service, in a dedicated namespace.

use std::path::Path;

use serde_json::{Value, json};

use crate::{CertificateAuthority, Namespace, Node, Subject, manifest::build_pod_spec, wait_until};

/// A running `gate-service`, which is deleted when this is dropped.
pub struct Service {
    /// The namespace of the pod and the Service.
    pub ns: Namespace,
    /// The CA that issued the server certificate.
    pub ca: CertificateAuthority,
    /// `service.NAMESPACE`. The certificate covers this name and the fully qualified one, but not
    /// `service.NAMESPACE.svc`.
    pub host: String,
    /// The cluster IP of the Service.
    pub address: String,
}

impl Service {
    /// A port that serves only HTTP/1.1. Port 443 also serves HTTP/2.
    pub const HTTP1_PORT: u16 = 8444;
    /// A port of the Service on which no process listens.
    pub const CLOSED_PORT: u16 = 8445;

    /// Deploys `program`, and waits until the service accepts connections at its cluster IP.
    pub fn start(program: &Path, ca: CertificateAuthority) -> Self {
        let mut ns = Namespace::new("called", Node::Host);
        let host = format!("service.{}", ns.name);
        let rbac = "rbac.authorization.k8s.io";
        ns.apply_cluster_wide(&json!({
            "apiVersion": format!("{rbac}/v1"),
            "kind": "ClusterRoleBinding",
            "metadata": {"name": ns.name},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "system:auth-delegator"},
            "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": ns.name}],
        }));

        let (certificate, key) =
            ca.issue(Subject::server(&[&host, &format!("{host}.svc.cluster.local")]));
        let variables = [("CA_CERTIFICATE", &ca.pem), ("CERTIFICATE", &certificate), ("KEY", &key)];
        let mut pod = build_pod_spec(&["/gate-service"]);
        pod["volumes"] =
            json!([{"name": "program", "hostPath": {"path": program, "type": "File"}}]);
        let container = &mut pod["containers"][0];
        container["volumeMounts"] = json!([{"name": "program", "mountPath": "/gate-service"}]);
        container["env"] =
            variables.map(|(name, value)| json!({"name": name, "value": value})).into();
        // Without a CPU request, the pod is starved on a busy node.
        container["resources"] = json!({"requests": {"cpu": "100m"}});
        let mut deployment = ns.build_workload("Deployment", "service", pod);
        deployment["spec"]["template"]["spec"]["automountServiceAccountToken"] = true.into();
        ns.apply(&deployment);

        let ports = [
            (443, 8443),
            (Self::HTTP1_PORT, Self::HTTP1_PORT),
            (Self::CLOSED_PORT, Self::CLOSED_PORT),
        ];
        let ports = ports
            .map(|(port, target_port)| json!({"name": format!("p{port}"), "port": port, "targetPort": target_port}));
        let spec = json!({"selector": {"app": "service"}, "ports": ports});
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "service"}, "spec": spec});
        let address =
            ns.kubectl("create -o jsonpath={.spec.clusterIP} -f -").input(service).expect_success();
        wait_until("the service to accept connections", || {
            Node::Host
                .command("timeout 1 bash -c")
                .arg(format!(": </dev/tcp/{address}/443"))
                .try_run()
        });
        Self { ns, ca, host, address }
    }

    /// Builds an `apiCall` to `path`, which may start with `:PORT`.
    pub fn build_api_call(&self, path: &str) -> Value {
        let url = format!("https://{}{path}", self.host);
        json!({"service": {"url": url, "caBundle": self.ca.pem, "timeout": "8s"}})
    }

    /// Returns the requests received so far, one line of method and URL each.
    pub fn read_log(&self) -> String {
        self.ns.kubectl("logs deployment/service").expect_success()
    }
}
