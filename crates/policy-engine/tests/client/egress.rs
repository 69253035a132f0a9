//! Enforcement of the egress policy. Every host name resolves to a test server or not at all.

use palisade_net::egress::EgressPolicy;
use palisade_policy_engine::client::EgressMode;
use serde_json::json;

use crate::{server::*, *};

/// Builds a client whose mock API server has two Services, both of which resolve to loopback.
async fn build_restricted_client(allowed: &[&str]) -> Client {
    let api_server = Server::start(None, |path, _| async move {
        let build_service = |spec| json!({"apiVersion": "v1", "kind": "Service", "spec": spec});
        let (status, body) = match path.trim_start_matches("/api/v1/namespaces/shop") {
            "/services/scanner" => (200, build_service(json!({"clusterIPs": ["127.0.0.1"]}))),
            "/services/alias" => {
                (200, build_service(json!({"type": "ExternalName", "externalName": "127.0.0.1"})))
            }
            "/configmaps/limits" => (200, json!({"data": {"max": "3"}})),
            "/configmaps/forbidden" => (403, json!({"message": "private"})),
            _ => (404, json!({"status": "Failure", "reason": "NotFound", "code": 404})),
        };
        build_reply(status, body.to_string())
    })
    .await;
    let client =
        kube::Client::try_from(kube::Config::new(api_server.get_loopback_url("").parse().unwrap()))
            .unwrap();
    let allowed = allowed.iter().map(|entry| entry.parse().unwrap()).collect();
    let policy = EgressPolicy { cluster_domain: "cluster.test".into(), allowed };
    let egress_mode = EgressMode::Restricted { policy, client: client.clone() };
    Client::new(Settings { egress_mode, api_server: Some(client), ..Settings::default() })
}

#[tokio::test]
async fn denies_loopback_by_any_name_unless_range_is_listed() {
    let server = Server::start_counter(None).await;
    let (denying_client, allowing_client) =
        (build_restricted_client(&[]).await, build_restricted_client(&["127.0.0.1"]).await);
    let hosts = [
        ("127.0.0.1", "neither a Service of the cluster"),
        ("scanner.shop", "127.0.0.1 is a local or metadata address"),
        ("Scanner.Shop.svc.cluster.test", "127.0.0.1 is a local or metadata address"),
        ("alias.shop", "Service shop/alias is an ExternalName for 127.0.0.1"),
    ];
    for (request_index, (host, expected)) in hosts.into_iter().enumerate() {
        let call = build_get_call(server.get_url(host, "/"));
        assert_contains(send_call(&denying_client, call.clone()).await, expected);
        assert_eq!(send_call(&allowing_client, call).await, request_index.to_string());
    }
}

#[tokio::test]
async fn rejects_two_label_name_without_service() {
    let server = Server::start_counter(None).await;
    let output = send_call(
        &build_restricted_client(&["127.0.0.1"]).await,
        build_get_call(server.get_url("app.localhost", "/")),
    )
    .await;
    assert_contains(output, "there is no Service localhost/app");
    assert!(server.get_requests().is_empty());
}

#[tokio::test]
async fn reads_config_map_and_names_missing_permission() {
    let (client, deadline) = (build_restricted_client(&[]).await, Instant::now() + LONG_TIMEOUT);
    let config_map = client.get_config_map("shop", "limits", deadline).await.unwrap();
    assert_eq!(serde_json::to_value(&config_map).unwrap()["data"]["max"], "3");
    let forbidden = client.get_config_map("shop", "forbidden", deadline).await;
    assert_contains(forbidden.unwrap_err().0, "security.rancher.io/aggregate-to-gate");
}
