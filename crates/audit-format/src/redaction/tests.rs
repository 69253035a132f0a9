use age::{pq::Identity, secrecy::ExposeSecret};
use serde_json::json;

use super::*;
use crate::testing::{build_resource, parse_object};

const BASE64: &str = "aHVudGVyMg==";

fn create_redactor(recipients: &[&Identity]) -> Redactor {
    let recipients = recipients.iter().map(|identity| identity.to_public().to_string()).collect();
    Redactor::new(&[1; 32], &RedactionConfig { recipients, ..RedactionConfig::default() }).unwrap()
}

/// Renders an object of the core `kind`, named `a/b` unless `fields` names it.
fn render_object(redactor: &Redactor, kind: &str, mut fields: Value) -> String {
    for (key, default) in [("namespace", "a"), ("name", "b")] {
        if fields["metadata"][key].is_null() {
            fields["metadata"][key] = default.into();
        }
    }
    let resource = build_resource(&format!("v1/{}s", kind.to_lowercase()), kind);
    redactor
        .render_file(&resource, &parse_object(&resource, &fields), 0, |_| Ok(false))
        .unwrap()
        .unwrap()
}

fn parse_yaml(file: &str) -> Value {
    serde_saphyr::from_str(file).unwrap()
}

#[test]
fn redacts_secret_data_and_annotations_with_digests_or_encryption() {
    let annotations = json!({"a.test/original": format!("hunter2 {BASE64}")});
    let secret = json!({"metadata": {"annotations": annotations}, "data": {"key": BASE64}});
    for redactor in [create_redactor(&[]), create_redactor(&[&Identity::generate()])] {
        let file = render_object(&redactor, "Secret", secret.clone());
        assert!(file.contains("  key: ") && file.contains("a.test/original: "), "{file}");
        assert!(!file.contains("hunter2") && !file.contains(BASE64), "{file}");
    }
}

#[test]
fn only_redacted_files_have_the_apply_guard() {
    for redactor in [create_redactor(&[]), create_redactor(&[&Identity::generate()])] {
        let has_guard = |kind, fields| {
            parse_yaml(&render_object(&redactor, kind, fields))["metadata"]["generation"]
                .is_string()
        };
        assert!(has_guard("Secret", json!({})));
        assert!(has_guard("ConfigMap", json!({"data": {"password": "hunter2"}})));
        assert!(!has_guard("ConfigMap", json!({"data": {"user": "alice"}})));
    }
}

#[test]
fn digest_matches_only_the_same_value_in_the_same_field_of_the_same_object() {
    let get_digest = |redactor: &Redactor, [kind, namespace, name, key, value]: [&str; 5]| {
        let fields =
            json!({"metadata": {"namespace": namespace, "name": name}, "data": {key: value}});
        parse_yaml(&render_object(redactor, kind, fields))["data"][key].take()
    };
    let redactor = create_redactor(&[]);
    for kind in ["Secret", "ConfigMap"] {
        let parts = [kind, "a", "bc", "password", BASE64];
        let original = get_digest(&redactor, parts);
        assert_eq!(get_digest(&redactor, parts), original);
        let other_redactor = Redactor::new(&[2; 32], &RedactionConfig::default()).unwrap();
        assert_ne!(get_digest(&other_redactor, parts), original);
        assert_ne!(get_digest(&redactor, [kind, "ab", "c", "password", BASE64]), original);
        for index in 0..parts.len() {
            let mut changed = parts;
            changed[index] = "token";
            let digest = get_digest(&redactor, changed);
            assert!(digest != original && is_redacted_label(digest.as_str().unwrap()), "{digest}");
        }
    }
}

#[test]
fn header_changes_with_the_value_and_with_the_set_of_recipients() {
    let (first, second) = (Identity::generate(), Identity::generate());
    for kind in ["Secret", "ConfigMap"] {
        let get_header = |recipients: &[&Identity], value| {
            let file = render_object(
                &create_redactor(recipients),
                kind,
                json!({"data": {"token": value}}),
            );
            file.lines().next().unwrap().to_owned()
        };
        let original = get_header(&[&first, &second], BASE64);
        assert_eq!(original, get_header(&[&second, &first, &second], BASE64));
        assert_ne!(original, get_header(&[&first], BASE64));
        assert_ne!(original, get_header(&[&first, &second], "MQ=="));
    }
}

#[test]
fn encrypts_a_credential_and_leaves_its_siblings_readable() {
    let env = json!([{"name": "TOKEN", "value": "hunter2"}, {"name": "A", "value": "ENC[b]"}]);
    let file =
        render_object(&create_redactor(&[&Identity::generate()]), "Pod", json!({"env": env}));
    assert!(file.contains("type:str] # sops:enc\n- name: A\n  value: ENC[b]\n"), "{file}");
    assert!(!file.contains("hunter2"), "{file}");
}

#[test]
fn uses_digests_for_an_object_that_cannot_be_a_sops_file() {
    let redactor = create_redactor(&[&Identity::generate()]);
    let long_key = "k".repeat(MAX_PATH_LEN);
    for fields in [json!({"sops": 1, "token": "hunter2"}), json!({long_key: {"token": "hunter2"}})]
    {
        let file = render_object(&redactor, "Thing", fields);
        assert!(file.contains("token: hmac-sha256:") && !file.contains("ENC["), "{file}");
    }
}

#[test]
fn field_rules_add_and_exempt_values_but_never_expose_a_secret() {
    let parse_rules = |rules: &[(&str, &str)]| {
        rules.iter().map(|(resource, path)| FieldRule::parse(resource, path).unwrap()).collect()
    };
    let config = RedactionConfig {
        recipients: Vec::new(),
        fields: parse_rules(&[
            ("configmaps", "data.pin"),
            ("pods", "data.user"),
            ("*", "metadata"),
        ]),
        except_fields: parse_rules(&[("*", "data")]),
    };
    let redactor = Redactor::new(&[1; 32], &config).unwrap();
    let fields = json!({"data": {"pin": "hunter2", "token": "public", "user": "alice"}});
    let file = parse_yaml(&render_object(&redactor, "ConfigMap", fields.clone()));
    assert!(is_redacted_label(file["data"]["pin"].as_str().unwrap()), "{file}");
    let readable = [&file["data"]["token"], &file["data"]["user"], &file["metadata"]["name"]];
    assert_eq!(readable, ["public", "alice", "b"]);
    assert!(!render_object(&redactor, "Secret", fields).contains("public"));
}

#[test]
fn rejects_a_private_key_as_recipient_without_quoting_it() {
    let key = Identity::generate().to_string().expose_secret().to_owned();
    let config = RedactionConfig { recipients: vec![key.clone()], ..RedactionConfig::default() };
    let error = Redactor::new(&[1; 32], &config).err().unwrap().to_string();
    assert!(error.contains("recipient 1") && !error.contains(&key), "{error}");
}
