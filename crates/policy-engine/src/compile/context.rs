//! Compiles context entries: API calls, ConfigMap references and variables.

use palisade_api::gate::{ConfigMapReference, ContextEntry, Method, Variable};

use super::{
    api_call::CallTemplate,
    query::{Purpose, Query},
    scope::{Origin, Scope},
    template::{Template, Text},
};
use crate::{
    call::{format_config_map_path, is_object_name},
    field::{InField, Result, ensure, reject},
    json,
};

pub const INVALID_CONFIG_MAP_NAME: &str =
    "the ConfigMap's name or namespace is not a valid Kubernetes name";

pub struct Entry {
    pub name: String,
    pub source: Source,
    /// The `jmesPath` that is applied to the source's value.
    pub transform: Option<Query>,
    pub default: Option<Template>,
}

pub enum Source {
    Call(Box<CallTemplate>),
    ConfigMap { namespace: Text, name: Text },
    Value(Template),
}

impl Entry {
    /// Returns the compiled entry and the origin of its value.
    pub fn compile(raw: &ContextEntry, scope: &mut Scope) -> Result<(Self, Origin)> {
        let name = raw.name.clone();
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        let is_identifier = !name.is_empty() && name.bytes().all(is_name_byte);
        let message = format!(
            "{name:?} is a built-in variable, or has characters other than letters, digits, _ and -"
        );
        ensure(is_identifier && !Scope::is_built_in(&name), message).in_field("name")?;
        let (field, source, transform, default) =
            match (&raw.api_call, &raw.config_map, &raw.variable) {
                (Some(call), None, None) => {
                    let source = CallTemplate::compile(call, scope).map(Box::new).map(Source::Call);
                    ("apiCall", source, call.jmes_path.as_ref(), call.default.as_ref())
                }
                (None, Some(reference), None) => {
                    ("configMap", compile_config_map(reference, scope), None, None)
                }
                (None, None, Some(variable @ Variable { value, jmes_path, default })) => {
                    let transform = value.as_ref().and(jmes_path.as_ref());
                    ("variable", compile_variable(variable, scope), transform, default.as_ref())
                }
                _ => return reject("expected exactly one of apiCall, configMap and variable"),
            };
        let source = source.in_field(field)?;
        let mut origin = Origin::default();
        match &source {
            Source::Call(call) => origin.taint.echoed = call.can_echo(),
            Source::ConfigMap { .. } => {}
            Source::Value(template) => origin = template.get_origin(),
        }
        let transform =
            transform.map(|code| Query::compile_bare(code, Purpose::Transform(&origin), scope));
        let transform = transform.transpose().in_field("jmesPath").in_field(field)?;
        if let Some(query) = &transform {
            origin.taint = origin.taint.merge(query.origin.taint);
            origin.operation_use = query.origin.operation_use;
        }
        let default = default.map(|value| Template::compile(value, scope));
        let default = default.transpose().in_field("default").in_field(field)?;
        if let Some(template) = &default {
            origin = origin.merge(template.get_origin());
        }
        Ok((Self { name, source, transform, default }, origin))
    }

    /// Returns the method and path of the entry's request to the API server, if no expression
    /// changes the path.
    pub fn get_literal_api_request(&self) -> Option<(Method, String)> {
        match &self.source {
            Source::Call(call) => call.get_literal_api_request(),
            Source::ConfigMap { namespace, name } => {
                let path = format_config_map_path(namespace.as_constant()?, name.as_constant()?);
                Some((Method::Get, path))
            }
            Source::Value(_) => None,
        }
    }
}

fn compile_config_map(reference: &ConfigMapReference, scope: &mut Scope) -> Result<Source> {
    let mut compile_name = |text| -> Result<Text> {
        let text = Text::compile(text, scope)?;
        ensure(text.as_constant().is_none_or(is_object_name), INVALID_CONFIG_MAP_NAME)?;
        Ok(text)
    };
    let namespace = reference.namespace.as_deref().unwrap_or("default");
    let namespace = compile_name(namespace).in_field("namespace")?;
    Ok(Source::ConfigMap { namespace, name: compile_name(&reference.name).in_field("name")? })
}

fn compile_variable(variable: &Variable, scope: &mut Scope) -> Result<Source> {
    Ok(Source::Value(match (&variable.value, &variable.jmes_path, &variable.default) {
        (Some(value), ..) => Template::compile(value, scope).in_field("value")?,
        (None, Some(code), _) => {
            let query = Query::compile_bare(code, Purpose::Value, scope).in_field("jmesPath")?;
            Template::SingleExpression(Box::new(query))
        }
        (None, None, Some(_)) => Template::Constant(json::null()),
        (None, None, None) => return reject("expected value, jmesPath or both"),
    }))
}
