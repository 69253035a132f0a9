//! Git object types and IDs.

use std::fmt;

use sha1::{Digest, Sha1};

/// The SHA-1 hash that identifies an object. The all-zero ID means "no object".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId(pub [u8; ObjectId::BYTES]);

/// The type of an object. The discriminants are the type numbers of pack entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Commit = 1,
    Tree = 2,
    Blob = 3,
    Tag = 4,
}

impl ObjectId {
    pub const BYTES: usize = 20;

    pub fn compute(kind: ObjectKind, data: &[u8]) -> Self {
        let kind = match kind {
            ObjectKind::Commit => "commit",
            ObjectKind::Tree => "tree",
            ObjectKind::Blob => "blob",
            ObjectKind::Tag => "tag",
        };
        let header = format!("{kind} {}\0", data.len());
        Self(Sha1::new().chain_update(header).chain_update(data).finalize().into())
    }

    pub fn from_hex(text: &[u8]) -> Option<Self> {
        let mut id = Self::default();
        hex::decode_to_slice(text, &mut id.0).ok().map(|()| id)
    }

    pub fn non_zero(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}
