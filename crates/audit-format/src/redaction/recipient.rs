//! An age public key whose owner can decrypt the encrypted files.

use std::fmt;

use age::{pq, x25519};
use anyhow::Result;

#[derive(Clone, PartialEq)]
pub enum Recipient {
    #[expect(deprecated, reason = "`age-keygen` generates X25519 keys by default")]
    Classic(x25519::Recipient),
    PostQuantum(Box<pq::Recipient>),
}

impl Recipient {
    pub fn parse(text: &str) -> Option<Self> {
        let post_quantum = || Some(Self::PostQuantum(Box::new(text.parse().ok()?)));
        text.parse().ok().map(Self::Classic).or_else(post_quantum)
    }

    /// Encrypts `key` for this recipient, as an ASCII-armored age file.
    pub fn wrap_key(&self, key: &[u8]) -> Result<String> {
        Ok(match self {
            Self::Classic(recipient) => age::encrypt_and_armor(recipient, key)?,
            Self::PostQuantum(recipient) => age::encrypt_and_armor(&**recipient, key)?,
        })
    }
}

impl fmt::Display for Recipient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Classic(recipient) => recipient.fmt(f),
            Self::PostQuantum(recipient) => recipient.fmt(f),
        }
    }
}
