//! Certificates and credentials.

use std::{fs, path::Path};

use palisade_policy_engine::client::{Credentials, RootCerts, TokenSource};

use crate::{server::*, *};

fn build_client_with_credentials(directory: &Path) -> Client {
    let credentials = Credentials {
        token: Some(TokenSource::File(directory.join("token"))),
        secrets_directory: Some(directory.join("secrets")),
    };
    Client::new(Settings { credentials, ..Settings::default() })
}

fn write_file(file: &Path, text: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}

#[tokio::test]
async fn verifies_server_per_call_despite_pooled_connections() {
    let ca = TestCa::new();
    let server = Server::start_counter(ca.build_acceptor("127.0.0.1", "h2", false)).await;
    let bundle = format!("\u{feff}{}# another\n{}", ca.pem(), TestCa::new().pem());
    let client = build_client();
    for (trust, expected) in [
        (Trust::Any, "0"),
        (Trust::Default, "not signed by a trusted CA"),
        (Trust::Bundle(ca.pem().into()), "1"),
        (Trust::Bundle(TestCa::new().pem().into()), "not signed by a trusted CA"),
        (Trust::Bundle("not PEM".into()), "caBundle: the text contains no PEM certificate"),
        (Trust::Bundle(bundle.replace('\n', "\r\n").into()), "2"),
    ] {
        assert_contains(
            send_call(&client, build_call_with(server.get_loopback_url("/"), trust, Auth::None))
                .await,
            expected,
        );
    }

    let mut root_certs = RootCerts::default();
    root_certs.add(&ca.pem()).unwrap();
    let client = Client::new(Settings { root_certs, ..Settings::default() });
    assert_eq!(send_call(&client, build_get_call(server.get_loopback_url("/"))).await, "3");
    let other = Server::start_counter(ca.build_acceptor("other.test", "h2", false)).await;
    assert_contains(
        send_call(&client, build_get_call(other.get_loopback_url("/"))).await,
        "not valid for name",
    );
}

#[tokio::test]
async fn sends_current_token_over_verified_tls_only() {
    let (ca, directory) = (TestCa::new(), tempfile::tempdir().unwrap());
    let server = Server::start_counter(ca.build_acceptor("127.0.0.1", "h2", false)).await;
    let (client, trust) =
        (build_client_with_credentials(directory.path()), Trust::Bundle(ca.pem().into()));
    for token in ["first\n", "second"] {
        write_file(&directory.path().join("token"), token);
        send_call(
            &client,
            build_call_with(server.get_loopback_url("/"), trust.clone(), Auth::Token),
        )
        .await;
    }
    send_call(&client, build_call_with(server.get_loopback_url("/"), trust.clone(), Auth::None))
        .await;

    let http_server = Server::start_counter(None).await;
    for (url, trust) in
        [(server.get_loopback_url("/"), Trust::Any), (http_server.get_loopback_url("/"), trust)]
    {
        assert_contains(
            send_call(&client, build_call_with(url, trust, Auth::Token)).await,
            "verified TLS only",
        );
    }
    assert_eq!(server.get_authorization_headers(), ["Bearer first", "Bearer second", ""]);
    assert!(http_server.get_requests().is_empty());
}

#[tokio::test]
async fn basic_auth_and_mtls_read_only_mounted_secrets() {
    let (ca, directory) = (TestCa::new(), tempfile::tempdir().unwrap());
    let (certificate, key) = ca.issue_certificate("gate");
    for secret_directory in
        ["secrets/mine", "outside"].map(|secret_directory| directory.path().join(secret_directory))
    {
        write_file(&secret_directory.join("username"), "Aladdin\r\n");
        write_file(&secret_directory.join("password"), "open sesame\n");
        write_file(&secret_directory.join("tls.crt"), &certificate.pem());
        write_file(&secret_directory.join("tls.key"), &key.serialize_pem());
    }
    let client = build_client_with_credentials(directory.path());
    let call = |server: &Server, auth| {
        send_call(
            &client,
            build_call_with(server.get_loopback_url("/"), Trust::Bundle(ca.pem().into()), auth),
        )
    };

    let server = Server::start_counter(ca.build_acceptor("127.0.0.1", "h2", false)).await;
    assert_eq!(call(&server, Auth::Basic("mine".into())).await, "0");
    for secret in ["absent", "../outside"] {
        assert_contains(call(&server, Auth::Basic(secret.into())).await, "gate.credentialSecrets");
    }
    assert_eq!(server.get_authorization_headers(), ["Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="]);

    let mtls_server = Server::start_counter(ca.build_acceptor("127.0.0.1", "http/1.1", true)).await;
    assert_eq!(call(&mtls_server, Auth::MutualTls("mine".into())).await, "0");
    call(&mtls_server, Auth::None).await;
    assert_eq!(mtls_server.get_requests().len(), 1);
}
