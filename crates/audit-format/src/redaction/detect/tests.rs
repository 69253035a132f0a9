//! In these inputs, `«` and `»` enclose exactly the text that must be redacted.

use std::io::Write;

use data_encoding::BASE64;
use flate2::{Compression, write::GzEncoder};
use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::testing::{arbitrary_text, build_seeded_config};

/// Returns `document` with each finding enclosed in `«` and `»`.
fn mark_findings(document: &Value) -> Value {
    let fields = document.as_object().unwrap();
    let marked = find_credentials(fields).apply(fields, |_, scalar, extent| {
        let text = scalar.as_str().map_or_else(|| scalar.to_string(), str::to_owned);
        Ok(match extent {
            Extent::Whole => format!("«{text}»"),
            Extent::Spans(spans) => replace_spans(&text, spans, |span| format!("«{span}»")),
        })
    });
    marked.unwrap().into()
}

#[track_caller]
fn assert_documents(documents: impl IntoIterator<Item = Value>) {
    let mut mismatches = Vec::new();
    for expected in documents {
        let input = serde_json::from_str(&expected.to_string().replace(['«', '»'], "")).unwrap();
        let actual = mark_findings(&input);
        if actual != expected {
            mismatches.push(format!("expected {expected}\n  actual {actual}"));
        }
    }
    assert!(mismatches.is_empty(), "\n{}", mismatches.join("\n"));
}

#[track_caller]
fn assert_texts(texts: &[&str]) {
    assert_documents(texts.iter().map(|text| json!({"text": text})));
}

#[test]
fn redacts_values_under_credential_names() {
    let names = "password Password DB_PASSWORD PGPASSWORD db.passwd adminPwd SMTP_PASS requirepass \
        passphrase password2 PASSWORD_PROD passwordBase64 token authToken GITHUB_TOKEN TOKEN_GITHUB \
        accesstoken secret clientSecret JWT_SECRET SECRET_KEY_BASE secretKey apiKey APIKey apikey \
        x-api-key AWS_SECRET_ACCESS_KEY privateKey client-key-data encryption_key credentials \
        REDIS_AUTH masterauth Authorization PROXY_PASS example.com/admin-password \
        STRIPE_KEY PASSWORD_SERVER MOUNT_PASSWORD enablePassword RABBITMQ_ERLANG_COOKIE passkey";
    for name in names.split_whitespace() {
        assert_documents([
            json!({"spec": {name: "«made-up»"}}),
            json!({"env": [{"name": name, "value": "«made-up»"}, {"name": "A", "value": "b"}]}),
        ]);
    }
    assert_eq!(mark_findings(&json!({"password": 12345})), json!({"password": "«12345»"}));
}

#[test]
fn keeps_references_and_settings_readable() {
    let names = "secretName topologyKey tokenAudience existingSecret existingSecretPasswordKey \
        passwordKey passwordSecretKey passwordFile PASSWORD_POLICY token_url tokenTTL key publicKey \
        imagePullSecret tlsSecret passwordSecret secrets bypass proxy_pass PWD CACHE_KEY author \
        checksum/secret example.com/auth-secret AWS_ACCESS_KEY_ID authMethod PASSWORD_SECRET_KEY TOKEN_HEADER";
    assert_documents(names.split_whitespace().map(|name| json!({name: "made-up"})));

    let values = [
        "",
        "true",
        "None",
        "$(DB_PASSWORD)",
        "${PW}",
        "${PW:-}",
        "${env:PW}",
        "$PW",
        "{{ .Values.a }}",
        "$__file{/a}",
        "/run/secrets/db",
        "<password>",
        "vault:kv/a#b",
        "Bearer ${TOKEN}",
    ];
    assert_documents(values.map(|value| json!({"password": value})));
    assert_documents([
        json!({"valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}}),
        json!({"volumes": [{"name": "token", "secret": {"secretName": "a", "defaultMode": 420}}]}),
        json!({"serviceAccountToken": {"audience": "vault", "expirationSeconds": 600, "path": "token"}}),
        json!({"password": {"name": "db", "key": "password"}, "automountServiceAccountToken": true}),
        json!({"secretKey": "username", "remoteRef": {"key": "prod/db"}}),
        json!({"auth": "ldap", "num_tokens": 256, "maxToken": 4096, "tlsKey": "tls.key"}),
        json!({"password": {"type": "string", "description": "password: the one to log in with"}}),
    ]);
}

#[test]
fn redacts_passwords_that_resemble_references() {
    let values = [
        "«$ecret1»",
        "«${PW:-made-up}»",
        "«${db.pw:made-up}»",
        "«/k3J+a/Q==»",
        "«password»",
        "«a b»",
    ];
    assert_documents(values.map(|value| json!({"password": value})));
}

#[test]
fn redacts_random_values_under_ambiguous_names() {
    assert_documents([
        json!({"STRIPE_KEY": "«x7Kq2Lm9Pz4Rt8Vw»", "key": "«0f3a9c1e-77b2-4d58-9e01-5c6a7b8d9e0f»"}),
        json!({"secret_id": "«0f3a9c1e77b24d589e015c6a7b8d9e0f»"}),
        json!({"key": "node-role.kubernetes.io/control-plane", "cacheKey": "productListingPageV2"}),
    ]);
}

#[test]
fn redacts_values_nested_under_credential_names() {
    assert_documents([
        json!({"password": {"value": "«made-up»"}, "tokens": ["«a»", "«b»"]}),
        json!({"passwords": {"alice": "«made-up»"}, "credentials": {"username": "alice"}}),
        json!({"secrets": [{"name": "db", "value": "«made-up»"}]}),
        json!({"secret": {"data": {"db": "«made-up»"}}}),
        json!({"patch": [{"op": "add", "path": "/spec/password", "value": "«made-up»"}]}),
        json!({"manifest": {"kind": "Secret", "metadata": {"name": "a"}, "data": {"b": "«Yw==»"}}}),
    ]);
}

#[test]
fn redacts_flag_values() {
    assert_documents([
        json!({"args": ["--db-password=«made up»", "--token", "«made-up»", "--port", "80"]}),
        json!({"args": ["--password", "--verbose", "--token-file", "t", "-Dapp.secret=«a»"]}),
        json!({"command": ["redis-cli", "-h", "db", "-a", "«made-up»", "ping"]}),
        json!({"command": ["mysql", "-u", "root", "«-pmade-up»"], "args": ["mkdir", "-p", "a"]}),
    ]);
    assert_texts(&[
        "run --password «made-up» --user a && run --api-key='«a b»' -v",
        "java -Xmx1g -Djavax.net.ssl.keyStorePassword=«made-up» -jar a.jar",
        "cd /a && PGPASSWORD=«made-up» psql; mysqldump -u root -p«made-up» db",
        "curl -sS -u alice:«made-up» -H \"Authorization: Basic «YTpi»\" http://a",
        "mysql -p\"$PW\"; redis-cli -a $(cat /a); run --token \"$(cat /a)\" --password=$(cat /a)",
        "--feature-gates=LegacyToken=true,Other=false",
    ]);
}

#[test]
fn redacts_only_the_credential_in_a_config_file() {
    assert_texts(&[
        "db:\n  user: app\n  password: «made up»\n  port: 5432\n",
        "db:\r\n  password: \"«ma\\\"de»\" # set\r\n  token: '«it''s»'\r\n",
        "db:\n  password: |\n    «line one\n    line two»\n  port: 1\n",
        "env:\n- name: DB_PASSWORD\n  value: «made-up»\n- name: A\n  value: b\n",
        "db: {user: app, password: «made-up», port: 1}\n",
        "\u{feff}password = «made up»\n[b]\n; api_key=«old»\n",
        "spring.datasource.password=«made-\\\n  up»\nserver.port=80\n",
        "export API_TOKEN=\"«made-up»\"\n: ${DB_PASSWORD:-«made-up»}\n",
        r#"{"user": "app", "password": "«made-up»", "token": «123456», "port": 1}"#,
        r#"{"a": "{\"password\":\"«made-up»\"}"}"#,
        r#"[{"name":"DB_PASSWORD","value":"«made-up»"}]"#,
        "<db><password>«made up»</password><a secret=\"«b»\"/></db>",
        "<name>fs.secret.key</name>\n<value>«made-up»</value>",
        "<add key=\"Password\" value=\"«made-up»\"/>",
        "port 6379\nrequirepass «made-up»\nmasterauth \"«a b»\"\n",
        "define('DB_PASSWORD', '«made-up»');\n$config['secret'] => '«a»';",
        "CREATE USER a WITH PASSWORD '«made-up»'; CREATE USER b IDENTIFIED BY '«c»';",
        "Server=db;User Id=app;Password=«made up»;Encrypt=true",
        "passwords = «[\"a\", \"b\"]»\n",
        "stats auth admin:«made-up»\nuser a insecure-password «b»\n",
        "user default on ~* >«made-up» +@all",
        "proxy_set_header Authorization \"Basic «YTpi»\"; proxy_set_header X-Api-Key $api_key;",
        "machine a.test login alice password «made-up»",
        "//registry.test/:_authToken=«made-up»",
    ]);
}

#[test]
fn keeps_config_files_without_literal_credentials_readable() {
    assert_texts(&[
        "password: \"\"\ntoken: # unset\nsecret: {}\nkey: a\nbearer_token_file: /var/run/token\n",
        "password = ${DB_PASSWORD}\ntoken = $__env{TOKEN}\nsecret: {{ .secret }}\n",
        "PASSWORD=\"${PASSWORD:-}\"\nTOKEN=$(cat /run/token)\nif [ \"$PASSWORD\" == a ]; then :; fi",
        "export PASSWORD=\"$(< \"${PASSWORD_FILE}\")\"\n",
        "password = os.environ[\"PW\"]\ntoken = get_token()\n",
        "Invalid token: log in again.\nPassword is required to continue.\n",
        "location / {\n  proxy_pass http://backend;\n}\n",
        "registry.test/external-secrets:v1",
        "usage: login <user> <password>",
    ]);
}

#[test]
fn redacts_whole_text_if_only_parsing_finds_the_credential() {
    assert_texts(&[
        "«password:\n  made-up\n»",
        "«password: first\n  second\n»",
        "«- value: made-up\n  name: DB_PASSWORD\n»",
        "«a: 1\n---\nkind: Secret\ndata:\n  b: Yw==\n»",
        r#"«{"args": ["--password", "made-up"]}»"#,
        r#"«{"config": "port 1\nmasterauth made-up\n"}»"#,
    ]);
}

#[test]
fn redacts_passwords_in_urls() {
    assert_texts(&[
        "postgres://app:«made-up»@db:5432/app?sslmode=require",
        "redis://:«p@ss/w#rd»@cache:6379/0 amqp://a:«b»@c",
        "https://«0f3a9c1e77b24d589e015c6a7b8d9e0f»@errors.test/1",
        "jdbc:mysql://db/app?user=app&password=«made-up»&ssl=true",
        "app:«made-up»@tcp(db:3306)/app",
        "postgres://app:$(DB_PASSWORD)@db/app ssh://git@git.test/a.git",
        "oci://registry.test:5000/app@sha256:0f3a https://a.test/@b https://a.test:${PORT}/@b",
    ]);
}

#[test]
fn redacts_private_keys_and_known_token_formats() {
    let body = |len: usize| "a1".repeat(len)[..len].to_owned();
    let pem = |label: &str| format!("-----BEGIN {label}-----\n{}\n-----END {label}-----", body(64));
    let tokens = [
        pem("PRIVATE KEY"),
        pem("OPENSSH PRIVATE KEY"),
        pem("PGP PRIVATE KEY BLOCK"),
        format!("ghp_{}", body(36)),
        format!("glpat-{}", body(20)),
        format!("xoxb-1{}", body(30)),
        format!("AKIA{}", body(16).to_uppercase()),
        format!("sk_live_{}", body(24)),
        format!("token-abc12:{}", body(54)),
        format!("eyJ{0}.eyJ{0}.{0}", body(20)),
        format!("$2y$10${}", body(53)),
    ];
    assert_documents(tokens.map(|token| json!({"note": format!("use «{token}» here")})));
    assert_texts(&[
        &pem("CERTIFICATE"),
        &format!("sha256:{}", body(64)),
        "task-runner-for-the-nightly-build-of-everything",
    ]);
}

fn encode_gzip(bytes: &[u8]) -> String {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    BASE64.encode(&encoder.finish().unwrap())
}

#[test]
fn redacts_credentials_inside_base64_and_gzip() {
    let (with_password, without) = (br#"{"password": "made-up"}"#, br#"{"hostname": "made-up"}"#);
    assert_texts(&[
        &format!("«{}»", BASE64.encode(with_password)),
        &format!("«{}»", encode_gzip(with_password)),
        &BASE64.encode(without),
        &encode_gzip(without),
    ]);
}

#[test]
fn redacts_encoded_text_that_exceeds_the_decode_budget() {
    let encoded = encode_gzip(&[0xff; 600]);
    let mut detector = Detector { findings: Findings::default(), depth: 0, decode_budget: 1000 };
    assert_eq!([(); 2].map(|()| detector.scan_text(&encoded)), [None, Some(Extent::Whole)]);
}

proptest! {
    #![proptest_config(build_seeded_config())]

    #[test]
    fn no_part_of_an_inserted_password_stays_readable(
        password in "Zq[A-Za-z0-9!%*+./:=@^_~-]{0,20}Zq",
        template in prop::sample::select(&[
            "password: PW\n", "a=1\r\npassword = PW\r\n", "{\"apiKey\":\"PW\"}", "run --token PW -v",
            "<password>PW</password>", "mysql://root:PW@db/a", "a;Pwd=PW;b", "export A_SECRET='PW'",
        ][..]),
    ) {
        let marked = mark_findings(&json!({"text": template.replace("PW", &password)}));
        let readable = marked["text"].as_str().unwrap().split(['«', '»']).step_by(2);
        prop_assert!(!readable.collect::<String>().contains("Zq"), "{}", marked);
    }

    #[test]
    fn spans_partition_any_text(
        parts in prop::collection::vec(prop_oneof![
            arbitrary_text(),
            "password|token|--secret|://|@|[=:] ?|\\\\?[\"']|\\$\\{|<|>|\\|\n|é| value|Bearer ",
        ], 0..12),
    ) {
        let text = parts.concat().replace(['«', '»'], "");
        let marked = mark_findings(&json!({"text": text}));
        prop_assert_eq!(marked["text"].as_str().unwrap().replace(['«', '»'], ""), text);
    }
}
