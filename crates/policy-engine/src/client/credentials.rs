//! The token and the mounted Secrets. Files are read at every use, since kubelet updates them.

use std::{fs, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::header::HeaderValue;
use palisade_net::tls::Identity;

use super::{TokenIssuer, error::AttemptError};

/// The sources of the credentials that calls can send.
#[derive(Default)]
pub struct Credentials {
    /// The source of bearer tokens. If `None`, calls are sent without a token.
    pub token: Option<TokenSource>,
    /// The directory with one subdirectory per Secret and one file per key.
    pub secrets_directory: Option<PathBuf>,
}

/// The source of a call's bearer token.
pub enum TokenSource {
    /// One token for every service.
    File(PathBuf),
    /// A token for each service's own audience.
    Issuer(Box<TokenIssuer>),
}

impl Credentials {
    pub(super) async fn get_bearer_header(
        &self,
        audience: &str,
    ) -> Result<Option<HeaderValue>, AttemptError> {
        let token = match &self.token {
            None => return Ok(None),
            Some(TokenSource::Issuer(issuer)) => issuer.get_token(audience).await?,
            Some(TokenSource::File(file)) => fs::read_to_string(file).map_err(|error| {
                AttemptError::Rejected(format!("cannot read the gate's token: {error}"))
            })?,
        };
        build_authorization_header(format!("Bearer {}", token.trim())).map(Some)
    }

    pub(super) fn get_basic_header(&self, secret: &str) -> Result<HeaderValue, AttemptError> {
        let username = self.read_secret_key(secret, "username")?;
        let password = self.read_secret_key(secret, "password")?;
        // Strips the trailing newline that an editor or `echo` adds.
        let pair = [&username, &password].map(|text| text.trim_end_matches(['\r', '\n'])).join(":");
        build_authorization_header(format!("Basic {}", BASE64_STANDARD.encode(pair)))
    }

    pub(super) fn read_identity(&self, secret: &str) -> Result<Identity, AttemptError> {
        Ok(Identity {
            chain: self.read_secret_key(secret, "tls.crt")?,
            key: self.read_secret_key(secret, "tls.key")?,
        })
    }

    fn read_secret_key(&self, secret: &str, key: &str) -> Result<String, AttemptError> {
        let is_valid_name = !secret.starts_with('.') && !secret.contains('/');
        let directory = self.secrets_directory.as_ref().filter(|_| is_valid_name);
        let text = directory
            .and_then(|directory| fs::read_to_string(directory.join(secret).join(key)).ok());
        let text = text.ok_or_else(|| {
            AttemptError::Rejected(format!(
                "no key {key} of Secret {secret} is mounted; create it in Palisade's namespace, \
                 and list it in the chart's gate.credentialSecrets"
            ))
        })?;
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    }
}

fn build_authorization_header(text: String) -> Result<HeaderValue, AttemptError> {
    let mut value = HeaderValue::try_from(text)
        .map_err(|_| AttemptError::Rejected("the credential is not a valid header value".into()))?;
    value.set_sensitive(true);
    Ok(value)
}
