//! Finds a host's keys in OpenSSH's `known_hosts` format. See `man sshd`.

use ring::hmac;
use russh::keys::PublicKey;
use russh::keys::ssh_key::known_hosts::{Entry, HostPatterns, KnownHosts, Marker};
use wildmatch::WildMatch;

/// Formats `host` and `port` as a `known_hosts` host name.
pub fn format_host_name(host: &str, port: u16) -> String {
    if port == 22 { host.to_owned() } else { format!("[{host}]:{port}") }
}

/// Returns the unrevoked keys of the host `name`. As in OpenSSH, malformed lines are skipped.
pub fn find_host_keys(known_hosts: &str, name: &str) -> Vec<PublicKey> {
    let entries = KnownHosts::new(known_hosts).flatten();
    let entries: Vec<_> =
        entries.filter(|entry| matches_host(entry.host_patterns(), name)).collect();
    let get_keys_with_marker = |marker: Option<Marker>| {
        entries.iter().filter(move |entry| entry.marker() == marker.as_ref()).map(Entry::public_key)
    };
    let is_revoked = |key: &PublicKey| {
        get_keys_with_marker(Some(Marker::Revoked))
            .any(|revoked| revoked.key_data() == key.key_data())
    };
    get_keys_with_marker(None).filter(|key| !is_revoked(key)).cloned().collect()
}

fn matches_host(patterns: &HostPatterns, name: &str) -> bool {
    match patterns {
        HostPatterns::HashedName { salt, hash } => {
            let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, salt);
            hmac::verify(&key, name.as_bytes(), hash).is_ok()
        }
        HostPatterns::Patterns(patterns) => {
            let matches_pattern =
                |pattern: &str| WildMatch::new_case_insensitive(pattern).matches(name);
            let mut negated = patterns.iter().filter_map(|pattern| pattern.strip_prefix('!'));
            patterns.iter().any(|pattern| matches_pattern(pattern)) && !negated.any(matches_pattern)
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use russh::keys::ssh_key::private::Ed25519Keypair;

    use super::*;

    #[test]
    fn finds_unrevoked_keys_by_name_pattern_or_hash() {
        let key = PublicKey::from(Ed25519Keypair::from_seed(&[1; 32]).public).to_openssh().unwrap();
        let hash =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, b"salt"), b"a.test");
        let hashed = format!("|1|c2FsdA==|{} KEY", BASE64_STANDARD.encode(hash));
        for (file, port, is_known) in [
            ("# comment\r\nmalformed\r\nb.test,A.test KEY me\r\n", 22, true),
            ("a.test KEY", 2222, false),
            ("[a.test]:2222 KEY", 2222, true),
            ("[a.test]:2222 KEY", 22, false),
            (&hashed, 22, true),
            (&hashed, 2222, false),
            ("*.test KEY", 22, true),
            ("*.test,!a.* KEY", 22, false),
            ("a.test KEY\n@revoked * KEY", 22, false),
            ("@cert-authority a.test KEY", 22, false),
        ] {
            let found =
                find_host_keys(&file.replace("KEY", &key), &format_host_name("a.test", port));
            assert_eq!(!found.is_empty(), is_known, "{file} on port {port}");
        }
    }
}
