//! The checksum in a state file.
//!
//! It is the first field of the JSON object or protobuf message, so that every truncation is
//! detected. Release 0.1.0 writes no checksum, and ignores the field when it reads.

use anyhow::{Context, Result, ensure};

const JSON_PREFIX: &[u8] = br#"{"crc32":""#;
const JSON_SEPARATOR: &[u8] = br#"","#;
/// The key of the length-delimited field 15, and its length.
const PROTOBUF_PREFIX: &[u8] = &[15 << 3 | 2, CHECKSUM_LEN as u8];
const CHECKSUM_LEN: usize = 8;

/// Returns the CRC-32 of `content` in hexadecimal.
pub fn compute_checksum(content: &[u8]) -> String {
    format!("{:08x}", crc32fast::hash(content))
}

/// Returns `content`, a JSON object or a protobuf message, with `checksum` as its first field.
pub fn insert_checksum(content: &[u8], checksum: &str) -> Vec<u8> {
    match content {
        [b'{', b'"', ..] => {
            [JSON_PREFIX, checksum.as_bytes(), JSON_SEPARATOR, &content[1..]].concat()
        }
        _ => [PROTOBUF_PREFIX, checksum.as_bytes(), content].concat(),
    }
}

/// Verifies the checksum in `stored`, if there is one, and returns the content without it.
pub fn strip_checksum(stored: &[u8]) -> Result<Vec<u8>> {
    let (fields, opening, separator): (_, &[u8], &[u8]) =
        match (stored.strip_prefix(JSON_PREFIX), stored.strip_prefix(PROTOBUF_PREFIX)) {
            (Some(fields), _) => (fields, b"{", JSON_SEPARATOR),
            (_, Some(fields)) => (fields, b"", b""),
            _ => {
                let is_truncated =
                    JSON_PREFIX.starts_with(stored) || PROTOBUF_PREFIX.starts_with(stored);
                ensure!(!is_truncated, "the content has only {} bytes", stored.len());
                return Ok(stored.to_vec());
            }
        };
    let (expected, fields) =
        fields.split_at_checked(CHECKSUM_LEN).context("the checksum is truncated")?;
    let fields = fields.strip_prefix(separator).context("the checksum is not terminated")?;
    let content = [opening, fields].concat();
    let actual = compute_checksum(&content);
    ensure!(
        actual.as_bytes() == expected,
        "the checksum is {actual}, expected {}",
        expected.escape_ascii()
    );
    Ok(content)
}

#[cfg(test)]
mod tests {
    use palisade_api::proto;
    use proptest::prelude::*;
    use prost::Message;
    use serde_json::{Value, json};

    use super::*;

    fn add_checksum(content: &[u8]) -> Vec<u8> {
        insert_checksum(content, &compute_checksum(content))
    }

    #[test]
    fn reader_without_checksum_support_parses_both_formats() {
        let parsed: Value = serde_json::from_slice(&add_checksum(br#"{"a":1}"#)).unwrap();
        assert_eq!(parsed["a"], 1);
        let name = proto::PolicyName { namespace: "shop".into(), name: "web".into() };
        let stored = add_checksum(&name.encode_to_vec());
        assert_eq!(proto::PolicyName::decode(stored.as_slice()).unwrap(), name);
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config(64))]

        #[test]
        fn detects_every_truncation_and_changed_content_byte(
            allowed in prop::collection::vec("[a-z/]{1,8}", 1..5),
            mask in 1..=255u8,
        ) {
            let json = json!({"allowed": allowed}).to_string().into_bytes();
            for content in [json, proto::Rules { allowed, ..Default::default() }.encode_to_vec()] {
                let stored = add_checksum(&content);
                prop_assert_eq!(&strip_checksum(&stored).unwrap(), &content);
                for length in 0..stored.len() {
                    prop_assert!(strip_checksum(&stored[..length]).is_err(), "length {}", length);
                }
                for index in JSON_PREFIX.len()..stored.len() {
                    let mut corrupt = stored.clone();
                    corrupt[index] ^= mask;
                    prop_assert!(strip_checksum(&corrupt).is_err(), "index {}", index);
                }
            }
        }
    }
}
