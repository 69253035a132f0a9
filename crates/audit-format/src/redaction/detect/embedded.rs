//! Decodes the documents that a string can hold: base64, gzip, JSON and YAML.

use std::io::Read;

use data_encoding::BASE64_NOPAD;
use flate2::read::GzDecoder;
use serde_json::Value;

/// A shorter string is far more likely to be an identifier than encoded text.
const MIN_BASE64_LEN: usize = 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Returns the bytes that `text` encodes, decompressed if they are gzip, and then truncated to
/// `max_len + 1` bytes.
pub fn decode_base64(text: &str, max_len: usize) -> Option<Vec<u8>> {
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    if !text.as_bytes().get(..MIN_BASE64_LEN)?.iter().all(is_base64) {
        return None;
    }
    let unwrapped = text.replace(['\r', '\n'], "");
    let bytes = BASE64_NOPAD.decode(unwrapped.trim_end_matches('=').as_bytes()).ok()?;
    if !bytes.starts_with(&GZIP_MAGIC) {
        return Some(bytes);
    }
    let mut decompressed = Vec::new();
    // The data before a decompression error is recoverable, so it is scanned too.
    let _ = GzDecoder::new(&*bytes).take(max_len as u64 + 1).read_to_end(&mut decompressed);
    Some(decompressed)
}

/// Returns the mappings and lists that `text` holds as JSON or YAML, or `None` if it is neither.
pub fn parse_documents(text: &str) -> Option<Vec<Value>> {
    let text = text.trim_start_matches('\u{feff}');
    let is_flow = text.trim_start().starts_with(['{', '[']);
    if is_flow && let Ok(document) = serde_json::from_str(text) {
        return Some(vec![document]);
    }
    if !is_flow && !text.contains('\n') {
        return None;
    }
    let options = serde_saphyr::options! {
        with_snippet: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        // These limits keep the expansion of aliases linear in the size of the text.
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: text.len() },
        budget: serde_saphyr::budget! { max_total_scalar_bytes: 4 * text.len() },
    };
    let mut documents: Vec<Value> =
        serde_saphyr::from_str_multiple_with_options(text, options).ok()?;
    documents.retain(|document| document.is_object() || document.is_array());
    Some(documents)
}
