//! Compiles URL templates, whose scheme, host and port are literal.

use hyper::Uri;
use palisade_api::gate::{Parameter, ServiceCall};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode as encode};

use super::{
    lexer::Segment,
    scope::Scope,
    template::{Template, Text},
};
use crate::field::{InField, Result, compile_each, ensure, reject};

/// All but RFC 3986's unreserved characters.
pub const VALUE_ENCODE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Characters that are invalid in a URL, and are percent-encoded in the template's literal text.
const LITERAL_ENCODE_SET: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`').add(b'{').add(b'}');

pub struct Url {
    /// The scheme, host and port, or `None` for the API server.
    pub origin: Option<Uri>,
    pub text: Text,
    pub query: Vec<(String, Template)>,
}

/// The reason that the scheme, host and port of a service URL are rejected.
#[derive(Debug, thiserror::Error)]
enum OriginError {
    #[error("the scheme, the host and the port cannot contain an expression")]
    HasExpression,
    #[error("a URL cannot contain credentials; use auth")]
    HasCredentials,
    #[error("expected the format https://service.namespace:port/path")]
    InvalidFormat,
}

impl Url {
    pub fn compile_api_path(path: &str, scope: &mut Scope) -> Result<Self> {
        let url = Self::compile(path, scope)?;
        match url.get_literal_prefix().strip_prefix('/') {
            Some(rest) if !rest.is_empty() && !rest.starts_with('/') => Ok(url),
            _ => reject("expected a literal prefix for the path, such as /api/v1/ or /apis/"),
        }
    }

    pub fn compile_service_url(service: &ServiceCall, scope: &mut Scope) -> Result<Self> {
        let (text, field) = match (&service.url, &service.url_path) {
            (Some(text), None) => (text, "url"),
            (None, Some(text)) => (text, "urlPath"),
            _ => return reject("expected exactly one of url and urlPath"),
        };
        let url = Self::compile(text, scope).in_field(field)?;
        let origin =
            parse_origin(url.get_literal_prefix(), url.text.0.len() == 1).in_field(field)?;
        let query = compile_each(&service.query, "query", |Parameter { key, value }| {
            let message = "expected a non-empty name without expressions";
            ensure(!key.is_empty() && !key.contains("{{"), message).in_field("key")?;
            let value = Template::compile(&value.as_str().into(), scope).in_field("value")?;
            Ok((encode(key, VALUE_ENCODE_SET).to_string(), value))
        })?;
        Ok(Self { origin: Some(origin), query, ..url })
    }

    fn compile(text: &str, scope: &mut Scope) -> Result<Self> {
        let mut text = Text::compile(text.trim(), scope)?;
        for segment in &mut text.0 {
            let Segment::Text(text) = segment else { continue };
            ensure(!text.contains(['#', '\\']), r"write # as %23, and \ as %5C")?;
            *text = encode(text, LITERAL_ENCODE_SET).to_string();
        }
        Ok(Self { origin: None, text, query: Vec::new() })
    }

    /// Returns the URL up to its first expression, unless that expression is in the path.
    pub fn get_literal_path(&self) -> Option<&str> {
        Some(self.get_literal_prefix())
            .filter(|prefix| self.text.0.len() == 1 || prefix.contains('?'))
    }

    /// The text before the first expression.
    fn get_literal_prefix(&self) -> &str {
        if let Some(Segment::Text(text)) = self.text.0.first() { text } else { "" }
    }
}

/// Parses the scheme, host and port. `prefix` is the URL up to its first expression, or the entire
/// URL if `is_literal`.
fn parse_origin(prefix: &str, is_literal: bool) -> Result<Uri, OriginError> {
    use OriginError::{HasCredentials, HasExpression, InvalidFormat};
    let (scheme, rest) =
        prefix.split_once("://").ok_or(if is_literal { InvalidFormat } else { HasExpression })?;
    let end = rest.find(['/', '?']).or(is_literal.then_some(rest.len())).ok_or(HasExpression)?;
    let authority = &rest[..end];
    if authority.contains('@') {
        return Err(HasCredentials);
    }
    let origin: Uri = format!("{scheme}://{authority}").try_into().map_err(|_| InvalidFormat)?;
    let host = origin.host().unwrap_or_default();
    let has_valid_port = authority == host || origin.port_u16().is_some_and(|port| port > 0);
    let is_valid = matches!(scheme, "http" | "https") && !host.is_empty() && has_valid_port;
    if is_valid { Ok(origin) } else { Err(InvalidFormat) }
}
