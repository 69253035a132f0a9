//! Keys of a test's own.

use std::fs;

use age::{secrecy::ExposeSecret, x25519::Identity};
use serde_json::{Value, json};

use crate::{Run, in_lab, scratch};

/// A pair of keys that `ssh-keygen` made.
#[derive(Clone)]
pub struct SshKey {
    pub private: String,
    pub public: String,
}

impl SshKey {
    /// `kind` is `ed25519`, `ecdsa` or `rsa`. An empty `passphrase` is none.
    pub fn generate(kind: &str, passphrase: &str) -> Self {
        let dir = scratch();
        let generate = in_lab("exec", "ssh-keygen -q -a 1 -C test -t").arg(kind);
        generate.arg("-N").arg(passphrase).arg("-f").arg(dir.path().join("key").display()).ok();
        let read = |name| fs::read_to_string(dir.path().join(name)).expect("it was just written");
        Self { private: read("key"), public: read("key.pub") }
    }
}

/// A key that opens encrypted Secrets.
pub struct AgeKey {
    pub private: String,
    /// The `encryption` of a GitRepoConfig that writes for this key.
    pub encryption: Value,
}

impl AgeKey {
    pub fn generate() -> Self {
        #[expect(deprecated, reason = "this is the kind of key that age-keygen makes")]
        let identity = Identity::generate();
        let encryption = json!({"age": {"recipients": [identity.to_public().to_string()]}});
        Self { private: identity.to_string().expose_secret().to_owned(), encryption }
    }

    /// Runs `sops decrypt` on the content of a YAML file.
    pub fn decrypt(&self, file: &str) -> Run {
        let environment = in_lab("exec", "env").arg(format!("SOPS_AGE_KEY={}", self.private));
        environment.words("sops decrypt --filename-override object.yaml").input(file)
    }
}
