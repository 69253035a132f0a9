//! Prevents a redacted file from being applied to a cluster.
//!
//! The guard is a string in an integer field of `metadata`, which every kind has. kubectl decodes
//! `metadata` before it sends any request, so even `replace --force` deletes nothing. The API
//! server rejects the string from any other client.

use serde_json::{Map, Value};

/// This field is server-owned, so it is otherwise absent from every file.
pub const APPLY_GUARD_KEY: &str = "generation";

const APPLY_GUARD: &str = "this file is redacted and cannot be applied";

pub fn insert_apply_guard(document: &mut Map<String, Value>) {
    document["metadata"][APPLY_GUARD_KEY] = APPLY_GUARD.into();
}
