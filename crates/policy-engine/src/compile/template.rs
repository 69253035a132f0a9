//! Text and JSON with `{{ }}` expressions. They are parsed once, with the policy.

use jmespath::Variable;
use serde_json::Value;

use super::{
    lexer::{self, Segment},
    operation_use::OperationUse,
    query::{Purpose, Query},
    scope::{Origin, Scope, Taint},
};
use crate::{
    field::{InField, Result, compile_each},
    json::{self, Json},
};

/// Text with interpolated expressions.
pub struct Text(pub Vec<Segment<Query>>);

impl Text {
    pub fn compile(text: &str, scope: &mut Scope) -> Result<Self> {
        let segments = lexer::split_segments(text)?.into_iter().map(|segment| match segment {
            Segment::Text(text) => Ok(Segment::Text(text)),
            Segment::Expression(source) => {
                Ok(Segment::Expression(Query::compile(source, Purpose::Value, scope)?))
            }
        });
        segments.collect::<Result<_>>().map(Self)
    }

    /// Returns the text if it has no expression.
    pub fn as_constant(&self) -> Option<&str> {
        match &self.0[..] {
            [] => Some(""),
            [Segment::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub fn get_taint(&self) -> Taint {
        let taint = |segment: &Segment<Query>| match segment {
            Segment::Text(_) => Taint::default(),
            Segment::Expression(query) => query.origin.taint,
        };
        self.0.iter().map(taint).collect()
    }

    fn get_operation_use(&self) -> OperationUse {
        let uses = self.0.iter().map(|segment| match segment {
            Segment::Text(text) => OperationUse::from_text(text),
            Segment::Expression(query) => query.origin.operation_use,
        });
        uses.collect()
    }
}

/// JSON whose strings may hold expressions.
pub enum Template {
    Constant(Json),
    /// A string that is one expression, and takes the type of its result.
    SingleExpression(Box<Query>),
    Text(Text),
    List(Vec<Template>),
    Object(Vec<(Text, Template)>),
}

impl Template {
    pub fn compile(value: &Value, scope: &mut Scope) -> Result<Self> {
        match value {
            Value::String(text) => Text::compile(text, scope).map(Self::from_text),
            Value::Array(items) => {
                let items = compile_each(items, "", |item| Self::compile(item, scope))?;
                let constants: Option<Vec<_>> = items.iter().map(Self::as_constant).collect();
                Ok(constants.map(json::array).map_or(Self::List(items), Self::Constant))
            }
            Value::Object(members) => {
                let members = members.iter().map(|(key, value)| {
                    Ok((
                        Text::compile(key, scope).in_field(key)?,
                        Self::compile(value, scope).in_field(key)?,
                    ))
                });
                let members: Vec<_> = members.collect::<Result<_>>()?;
                let constants =
                    members.iter().map(|(key, value)| key.as_constant().zip(value.as_constant()));
                let constants: Option<Vec<_>> = constants.collect();
                Ok(constants.map(json::object).map_or(Self::Object(members), Self::Constant))
            }
            Value::Number(number) => Ok(Self::Constant(json::integer(number.clone()))),
            Value::Bool(value) => Ok(Self::Constant(json::boolean(*value))),
            Value::Null => Ok(Self::Constant(json::null())),
        }
    }

    fn from_text(text: Text) -> Self {
        if let Some(constant) = text.as_constant() {
            return Self::Constant(json::string(constant));
        }
        // The trailing newline of a YAML block scalar is ignored.
        let is_single_expression = match &text.0[..] {
            [Segment::Expression(_), Segment::Text(end)] => end == "\n",
            segments => segments.len() == 1,
        };
        let mut segments = text.0;
        match segments.remove(0) {
            Segment::Expression(query) if is_single_expression => {
                Self::SingleExpression(Box::new(query))
            }
            first => Self::Text(Text([first].into_iter().chain(segments).collect())),
        }
    }

    fn as_constant(&self) -> Option<Json> {
        if let Self::Constant(value) = self { Some(value.clone()) } else { None }
    }

    pub fn get_taint(&self) -> Taint {
        match self {
            Self::Constant(_) => Taint::default(),
            Self::SingleExpression(query) => query.origin.taint,
            Self::Text(text) => text.get_taint(),
            Self::List(items) => items.iter().map(Self::get_taint).collect(),
            Self::Object(members) => members
                .iter()
                .map(|(key, value)| key.get_taint().merge(value.get_taint()))
                .collect(),
        }
    }

    pub fn get_origin(&self) -> Origin {
        Origin { taint: self.get_taint(), ..self.get_operation_use().into() }
    }

    /// Whether the template is a single expression whose `||` default is `value`.
    pub fn has_default(&self, value: &Variable) -> bool {
        matches!(self, Self::SingleExpression(query) if query.has_default(value))
    }

    pub fn get_operation_use(&self) -> OperationUse {
        match self {
            Self::Constant(value) => OperationUse::from_literal(value),
            Self::SingleExpression(query) => query.origin.operation_use,
            Self::Text(text) => text.get_operation_use(),
            Self::List(items) => items.iter().map(Self::get_operation_use).collect(),
            Self::Object(members) => members
                .iter()
                .map(|(key, value)| key.get_operation_use().merge(value.get_operation_use()))
                .collect(),
        }
    }
}
