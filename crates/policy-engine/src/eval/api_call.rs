//! Renders a compiled `apiCall` into an HTTP request.

use bytes::Bytes;
use hyper::Uri;
use percent_encoding::utf8_percent_encode as encode;

use super::{
    error::EvalError,
    evaluation::{Evaluation, Interrupt, Result},
    query::evaluate_non_null,
    template::{render_template, render_text},
};
use crate::{
    call::{Call, Target, Trust},
    compile::{CallTemplate, Query, Segment, Url, VALUE_ENCODE_SET, parse_header_value},
    json,
};

const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_URL_BYTES: usize = 16 << 10;

pub fn render_call(template: &CallTemplate, evaluation: &mut Evaluation) -> Result<Call> {
    let url = render_url(&template.url, evaluation)?;
    let mut target = template.target.clone();
    if let (Some(bundle), Target::Service { trust, .. }) = (&template.ca_bundle, &mut target) {
        *trust = Trust::Bundle(render_text(bundle, evaluation)?.into());
    }
    let headers = template.headers.iter().map(|(name, value)| {
        Ok((name.clone(), parse_header_value(name, &render_text(value, evaluation)?)?))
    });
    let headers = headers.collect::<Result<_>>()?;
    let body = template.body.as_ref().map(|body| render_template(body, evaluation)).transpose()?;
    let body = body.map(|body| Bytes::from(body.to_string()));
    if body.as_ref().is_some_and(|body| body.len() > MAX_BODY_BYTES) {
        return Err(EvalError::BodyTooLarge(MAX_BODY_BYTES).into());
    }
    let CallTemplate { method, timeout, retries, cache_ttl, .. } = *template;
    Ok(Call { target, method, url, headers, body, timeout, retries, cache_ttl })
}

/// No inserted value can change the structure of the URL.
fn render_url(template: &Url, evaluation: &mut Evaluation) -> Result<Uri> {
    let mut url = String::new();
    let mut path_insertions = Vec::new();
    for segment in &template.text.0 {
        match segment {
            Segment::Text(text) => url += text,
            Segment::Expression(query) => {
                let value = evaluate_non_null(query, evaluation)?;
                if !url.contains('?') {
                    path_insertions.push((url.len(), query));
                    // The API server decodes %2F before it splits a path.
                    if template.origin.is_none() && json::to_text(&value).contains('/') {
                        return Err(build_segment_error(query));
                    }
                }
                append_encoded(&mut url, &json::to_text(&value))?;
            }
        }
    }
    for (offset, query) in path_insertions {
        if !is_in_named_segment(&url, offset) {
            return Err(build_segment_error(query));
        }
    }
    for (key, value) in &template.query {
        let value = render_template(value, evaluation)?;
        for item in json::as_items(&value) {
            url.extend([if url.contains('?') { "&" } else { "?" }, key, "="]);
            append_encoded(&mut url, &json::to_text(item))?;
        }
    }
    Ok(url.try_into().map_err(EvalError::InvalidUrl)?)
}

fn append_encoded(url: &mut String, value: &str) -> Result<(), EvalError> {
    url.extend(encode(value, VALUE_ENCODE_SET));
    match url.len() > MAX_URL_BYTES {
        true => Err(EvalError::UrlTooLong(MAX_URL_BYTES)),
        false => Ok(()),
    }
}

/// Servers drop an empty segment and resolve `.` and `..`, however they are encoded.
fn is_in_named_segment(url: &str, offset: usize) -> bool {
    let (before, after) = url.split_at(offset);
    let before = before.rsplit('/').next().unwrap_or_default();
    let after = after.split(['/', '?']).next().unwrap_or_default();
    !matches!(&*[before, after].concat(), "" | "." | "..")
}

fn build_segment_error(query: &Query) -> Interrupt {
    EvalError::InvalidPathSegment(query.display_text.clone()).into()
}
