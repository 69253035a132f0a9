//! The errors of one attempt at a call. The admission response shows them to the requester.

use std::{error::Error, io, iter::successors, time::Duration};

use hyper::StatusCode;
use palisade_net::{connect::ConnectError, egress::EgressError};
use rustls::CertificateError;

use super::MAX_REPLY_BYTES;

/// No variant contains data from a response body.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum AttemptError {
    /// The call is not allowed, or a credential or other prerequisite is missing.
    #[error("{0}")]
    Rejected(String),
    #[error("cannot connect: {0}")]
    Connect(String),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("connection lost: {0}")]
    ConnectionLost(String),
    #[error("timed out after {0:?}")]
    Timeout(Duration),
    #[error("status {}{}", .0.as_u16(), if .0.is_redirection() { ", and redirects are not followed" } else { "" })]
    Status(StatusCode),
    #[error("the reply is larger than {} MiB", MAX_REPLY_BYTES >> 20)]
    TooLarge,
    #[error("the reply is not JSON (line {line}, column {column})")]
    NotJson { line: usize, column: usize },
}

impl AttemptError {
    /// Whether another attempt might succeed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connect(_) | Self::ConnectionLost(_) | Self::Timeout(_) => true,
            Self::Status(status) => {
                status.is_server_error() || matches!(status.as_u16(), 408 | 429)
            }
            Self::Rejected(_) | Self::Tls(_) | Self::TooLarge | Self::NotJson { .. } => false,
        }
    }

    /// Finds the cause within an HTTP client's error.
    pub fn from_client_error(error: &(dyn Error + 'static)) -> Self {
        // `io::Error::source` skips the wrapped error and returns that error's source.
        let causes = successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
            Some(error) => Some(error.get_ref()?),
            None => error.source(),
        });
        let mut last = error;
        for cause in causes {
            if let Some(attempt_error) = cause.downcast_ref::<Self>() {
                return attempt_error.clone();
            }
            if let Some(error) = cause.downcast_ref::<rustls::Error>() {
                return error.into();
            }
            last = cause;
        }
        Self::ConnectionLost(last.to_string())
    }
}

impl From<&rustls::Error> for AttemptError {
    fn from(error: &rustls::Error) -> Self {
        Self::Tls(match error {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => "the server's certificate is not signed by a trusted CA; check caBundle".into(),
            other => other.to_string(),
        })
    }
}

impl From<ConnectError> for AttemptError {
    fn from(error: ConnectError) -> Self {
        match error {
            ConnectError::Denied(error) => error.into(),
            ConnectError::Io(error) => Self::Connect(error.kind().to_string()),
            other => Self::Connect(other.to_string()),
        }
    }
}

impl From<EgressError> for AttemptError {
    fn from(error: EgressError) -> Self {
        Self::Rejected(error.to_string())
    }
}
