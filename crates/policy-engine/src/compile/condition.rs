//! The conditions of `deny` and `preconditions`.

use std::cmp::Ordering;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    comparison::{Comparison, Operator},
    scope::Scope,
    template::{Template, Text},
};
use crate::{
    field::{FieldError, InField, Result, iter_with_paths, reject},
    operators::{Membership, compare_durations, compare_order},
};

/// The `any` and `all` lists. The default value is always true.
#[derive(Default)]
pub struct Conditions {
    pub any: Option<Vec<Condition>>,
    pub all: Vec<Condition>,
}

pub struct Condition {
    pub comparison: Comparison,
    pub message: Option<Text>,
    /// The condition's path in its rule, for error messages.
    pub field: String,
    pub operator_name: &'static str,
}

const OPERATORS: [(&str, Operator); 18] = [
    ("Equals", Operator::Equals { is_negated: false }),
    ("NotEquals", Operator::Equals { is_negated: true }),
    ("AnyIn", Operator::In(Membership { requires_all: false, is_negated: false })),
    ("AllIn", Operator::In(Membership { requires_all: true, is_negated: false })),
    ("AnyNotIn", Operator::In(Membership { requires_all: false, is_negated: true })),
    ("AllNotIn", Operator::In(Membership { requires_all: true, is_negated: true })),
    ("GreaterThan", Operator::Order(compare_order, Ordering::is_gt)),
    ("GreaterThanOrEquals", Operator::Order(compare_order, Ordering::is_ge)),
    ("LessThan", Operator::Order(compare_order, Ordering::is_lt)),
    ("LessThanOrEquals", Operator::Order(compare_order, Ordering::is_le)),
    ("DurationGreaterThan", Operator::Order(compare_durations, Ordering::is_gt)),
    ("DurationGreaterThanOrEquals", Operator::Order(compare_durations, Ordering::is_ge)),
    ("DurationLessThan", Operator::Order(compare_durations, Ordering::is_lt)),
    ("DurationLessThanOrEquals", Operator::Order(compare_durations, Ordering::is_le)),
    ("Equal", Operator::Equals { is_negated: false }),
    ("NotEqual", Operator::Equals { is_negated: true }),
    ("In", Operator::In(Membership { requires_all: true, is_negated: false })),
    ("NotIn", Operator::In(Membership { requires_all: false, is_negated: true })),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "any and all, or a list of conditions")]
struct RawConditionLists {
    any: Option<Vec<Value>>,
    all: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a key, an operator and a value")]
struct RawCondition {
    key: Value,
    operator: String,
    value: Value,
    message: Option<String>,
}

fn deserialize<T: DeserializeOwned>(value: &Value) -> Result<T> {
    palisade_api::from_json(value).map_err(|error| FieldError {
        path: error.field.trim_end_matches('.').to_owned(),
        message: error.message,
    })
}

impl Conditions {
    /// `field` is the path of `raw` in its rule. The path of an error includes it.
    pub fn compile(raw: Option<&Value>, field: &str, scope: &mut Scope) -> Result<Self> {
        let mut compile_list = |items: &[Value], field: &str| -> Result<Vec<_>> {
            let items = iter_with_paths(items, field);
            items
                .map(|(item, path)| Condition::compile(item, &path, scope).in_field(&path))
                .collect()
        };
        match raw {
            None => Ok(Self::default()),
            Some(Value::Array(all)) => Ok(Self { any: None, all: compile_list(all, field)? }),
            Some(lists) => {
                let RawConditionLists { any, all } = deserialize(lists).in_field(field)?;
                let any = any.map(|any| compile_list(&any, &format!("{field}.any"))).transpose()?;
                let all = compile_list(&all.unwrap_or_default(), &format!("{field}.all"))?;
                Ok(Self { any, all })
            }
        }
    }

    /// Whether some condition compares `request.operation` with DELETE.
    pub fn tests_delete(&self) -> bool {
        let mut conditions = self.any.iter().flatten().chain(&self.all);
        conditions.any(|condition| condition.comparison.tests_delete())
    }
}

impl Condition {
    fn compile(raw: &Value, field: &str, scope: &mut Scope) -> Result<Self> {
        let RawCondition { key, operator, value, message } = deserialize(raw)?;
        let entry = OPERATORS.iter().find(|entry| entry.0.eq_ignore_ascii_case(&operator));
        let Some(&(operator_name, operator)) = entry else {
            let names = OPERATORS.map(|entry| entry.0).join(", ");
            let message = format!("unknown operator {operator:?}; use one of {names}");
            return reject(message).in_field("operator");
        };
        let mut compile_operand = |operand| match operand {
            Value::Null => reject("expected a value, found null"),
            operand => Template::compile(&operand, scope),
        };
        let key = compile_operand(key).in_field("key")?;
        let value = compile_operand(value).in_field("value")?;
        let comparison = Comparison::new(key, operator, value).in_field("value")?;
        let message =
            message.map(|text| Text::compile(&text, scope)).transpose().in_field("message")?;
        Ok(Self { comparison, message, field: field.to_owned(), operator_name })
    }
}
