//! Validates an `apiCall` and compiles it into a request template.

use std::{ops::RangeInclusive, time::Duration};

use hyper::{
    Uri,
    header::{self, HeaderName, HeaderValue},
};
use palisade_api::gate::{ApiCall, AuthType, DataItem, Method, Parameter, ServiceCall};
use palisade_net::{egress::Service, tls::parse_certificates};

use super::{
    scope::{Scope, Taint},
    template::{Template, Text},
    url::Url,
};
use crate::{
    call::{Auth, Target, Trust, is_object_name},
    field::{InField, Result, compile_each, ensure, reject},
    units::duration,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_TIMEOUT: Duration = Duration::from_millis(1);
/// The maximum timeout of an admission webhook.
const MAX_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CACHE_TTL: Duration = Duration::from_secs(24 * 3600);
const MAX_RETRIES: u8 = 5;
const MAX_HEADER_BYTES: usize = 16 << 10;

const NO_CERTIFICATE: &str =
    "no certificate found; expected PEM text that starts with -----BEGIN CERTIFICATE-----";

/// Headers that frame or route the request, which a policy cannot set.
const RESERVED_HEADERS: [&str; 8] = [
    "connection",
    "content-length",
    "host",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub struct CallTemplate {
    pub url: Url,
    pub target: Target,
    /// A `caBundle` that contains expressions. The rendered bundle overrides the trust of `target`.
    pub ca_bundle: Option<Text>,
    pub method: Method,
    pub headers: Vec<(HeaderName, Text)>,
    /// The request body, which is present only for a POST.
    pub body: Option<Template>,
    pub timeout: Duration,
    pub retries: u8,
    pub cache_ttl: Duration,
}

/// The reason that a service call's `auth` is rejected.
#[derive(Debug, thiserror::Error)]
enum AuthError {
    #[error("secretName is not a valid Secret name")]
    InvalidSecretName,
    #[error("credentials require an https URL, without insecureSkipVerify")]
    UnverifiedTls,
    #[error("auth conflicts with the Authorization header; set only one")]
    HeaderConflict,
    #[error("mTLS needs an https URL")]
    MutualTlsOverHttp,
    #[error("basic and mTLS need a secretName, and the other types take none")]
    SecretNameMismatch,
}

/// The reason that a header's value is invalid.
#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error("header {} is over {} KiB", .0, MAX_HEADER_BYTES >> 10)]
    TooLong(HeaderName),
    #[error("header {0} contains a newline or a control character")]
    ControlCharacter(HeaderName),
}

impl CallTemplate {
    pub fn compile(call: &ApiCall, scope: &mut Scope) -> Result<Self> {
        let cache_ttl = call.cache_ttl.as_deref().unwrap_or("0");
        let cache_ttl =
            parse_duration(cache_ttl, Duration::ZERO..=MAX_CACHE_TTL).in_field("cacheTTL")?;
        let body = compile_body(call, scope)?;
        let url = match (&call.url_path, &call.service) {
            (Some(path), None) => Url::compile_api_path(path, scope).in_field("urlPath")?,
            (None, Some(service)) => {
                Url::compile_service_url(service, scope).in_field("service")?
            }
            _ => return reject("expected exactly one of urlPath and service"),
        };
        let mut template = Self {
            url,
            target: Target::ApiServer,
            ca_bundle: None,
            method: if body.is_some() { Method::Post } else { Method::Get },
            headers: Vec::new(),
            body,
            timeout: DEFAULT_TIMEOUT,
            retries: 0,
            cache_ttl,
        };
        if let Some(service) = &call.service {
            template.configure_service(service, scope).in_field("service")?;
        }
        Ok(template)
    }

    fn configure_service(&mut self, service: &ServiceCall, scope: &mut Scope) -> Result<()> {
        self.headers =
            compile_each(&service.headers, "headers", |header| compile_header(header, scope))?;
        if let Some(timeout) = &service.timeout {
            self.timeout =
                parse_duration(timeout, MIN_TIMEOUT..=MAX_TIMEOUT).in_field("timeout")?;
        }
        self.retries = service.retries.unwrap_or_default();
        let message = format!("expected at most {MAX_RETRIES}, found {}", self.retries);
        ensure(self.retries <= MAX_RETRIES, message).in_field("retries")?;

        let bundle = service.ca_bundle.as_deref().unwrap_or_default();
        let bundle = Text::compile(bundle, scope).in_field("caBundle")?;
        let trust = match (bundle.as_constant(), service.insecure_skip_verify == Some(true)) {
            (Some(""), true) => Trust::Any,
            (_, true) => {
                let message = "insecureSkipVerify conflicts with caBundle; set only one";
                return reject(message).in_field("insecureSkipVerify");
            }
            (None | Some(""), false) => Trust::Default,
            (Some(pem), false) if parse_certificates(pem).is_ok() => Trust::Bundle(pem.into()),
            (Some(_), false) => return reject(NO_CERTIFICATE).in_field("caBundle"),
        };
        let auth = self.select_auth(service, &trust).in_field("auth")?;
        self.target = Target::Service { trust, auth };
        self.ca_bundle = bundle.as_constant().is_none().then_some(bundle);
        Ok(())
    }

    fn select_auth(&self, service: &ServiceCall, trust: &Trust) -> Result<Auth, AuthError> {
        let origin = self.url.origin.as_ref();
        let is_tls = origin.and_then(Uri::scheme_str) == Some("https");
        let is_verified = is_tls && *trust != Trust::Any;
        let has_header = self.headers.iter().any(|entry| entry.0 == header::AUTHORIZATION);
        let Some(auth) = &service.auth else {
            let is_cluster_service =
                origin.and_then(Uri::host).and_then(Service::from_host).is_some();
            let sends_token = is_cluster_service && is_verified && !has_header;
            return Ok(if sends_token { Auth::TokenForService } else { Auth::None });
        };
        match (auth.kind, auth.secret_name.as_deref()) {
            (_, Some(name)) if !is_object_name(name) => Err(AuthError::InvalidSecretName),
            (AuthType::Token | AuthType::Basic, _) if !is_verified => Err(AuthError::UnverifiedTls),
            (AuthType::Token | AuthType::Basic, _) if has_header => Err(AuthError::HeaderConflict),
            (AuthType::MutualTls, _) if !is_tls => Err(AuthError::MutualTlsOverHttp),
            (AuthType::None, None) => Ok(Auth::None),
            (AuthType::Token, None) => Ok(Auth::Token),
            (AuthType::Basic, Some(secret)) => Ok(Auth::Basic(secret.into())),
            (AuthType::MutualTls, Some(secret)) => Ok(Auth::MutualTls(secret.into())),
            _ => Err(AuthError::SecretNameMismatch),
        }
    }

    /// Returns the method and path of a call to the API server whose path has no expression.
    pub fn get_literal_api_request(&self) -> Option<(Method, String)> {
        let path = self.url.get_literal_path().filter(|_| self.target == Target::ApiServer)?;
        Some((self.method, path.to_owned()))
    }

    /// Whether the call sends request data to a service, which could echo that data.
    pub fn can_echo(&self) -> bool {
        let headers = self.headers.iter().map(|header| header.1.get_taint());
        let query = self.url.query.iter().map(|parameter| &parameter.1);
        let taint: Taint =
            query.chain(&self.body).map(Template::get_taint).chain(headers).collect();
        self.target != Target::ApiServer
            && taint.merge(self.url.text.get_taint()) != Taint::default()
    }
}

/// Compiles the body if the call is a POST. The method and the data each have several field
/// aliases.
fn compile_body(call: &ApiCall, scope: &mut Scope) -> Result<Option<Template>> {
    let service = call.service.as_ref();
    let aliases = service.map_or([None; 2], |service| [service.method, service.request_type]);
    let has_method = |method| call.method == Some(method) || aliases.contains(&Some(method));
    let is_post = has_method(Method::Post);
    let message = "the method is set to both GET and POST; set only one";
    ensure(!(is_post && has_method(Method::Get)), message)?;
    let (data, field) = match service.map_or(&[][..], |service| &service.data) {
        [] => (&call.data[..], "data"),
        data if call.data.is_empty() => (data, "service.data"),
        _ => return reject("data conflicts with service.data; set only one"),
    };
    let message = "a GET sends no data; set method: POST, or use service.query";
    ensure(is_post || data.is_empty(), message).in_field(field)?;
    let members = compile_each(data, field, |DataItem { key, value }| {
        let key = Text::compile(key, scope).in_field("key")?;
        Ok((key, Template::compile(value, scope).in_field("value")?))
    })?;
    Ok(is_post.then_some(Template::Object(members)))
}

fn compile_header(
    Parameter { key, value }: &Parameter,
    scope: &mut Scope,
) -> Result<(HeaderName, Text)> {
    let name = match HeaderName::try_from(key) {
        Ok(name) if !RESERVED_HEADERS.contains(&name.as_str()) => name,
        _ => {
            return reject(format!("{key:?} is not a header that a policy can set"))
                .in_field("key");
        }
    };
    let value = Text::compile(value.trim(), scope).in_field("value")?;
    parse_header_value(&name, value.as_constant().unwrap_or_default()).in_field("value")?;
    Ok((name, value))
}

pub fn parse_header_value(name: &HeaderName, text: &str) -> Result<HeaderValue, HeaderError> {
    if text.len() > MAX_HEADER_BYTES {
        return Err(HeaderError::TooLong(name.clone()));
    }
    text.try_into().map_err(|_| HeaderError::ControlCharacter(name.clone()))
}

fn parse_duration(text: &str, range: RangeInclusive<Duration>) -> Result<Duration> {
    let nanos = duration::parse(text).and_then(|nanos| nanos.try_into().ok());
    if let Some(parsed) = nanos.map(Duration::from_nanos).filter(|parsed| range.contains(parsed)) {
        return Ok(parsed);
    }
    let [min, max] =
        [range.start(), range.end()].map(|bound| duration::format(bound.as_nanos() as i64));
    reject(format!("{text:?} is not a duration from {min} to {max}, such as 2s"))
}
