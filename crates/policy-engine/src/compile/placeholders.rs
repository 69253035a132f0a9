//! Substitutes the results of nested expressions into a parsed expression. The results become
//! names, strings and values, and never pass through the parser.

use jmespath::{Variable, ast::Ast};

use super::lexer::{PLACEHOLDER, get_placeholder_index};
use crate::{
    jmespath::{ExpressionError, get_children_mut},
    json::{self, Json},
};

pub fn substitute(ast: &mut Ast, values: &[Json]) -> Result<(), ExpressionError> {
    match ast {
        Ast::Field { name, .. } => *name = substitute_text(name, values),
        Ast::Literal { value, .. } => *value = substitute_literal(value, values),
        Ast::MultiHash { elements, .. } => {
            elements.iter_mut().for_each(|pair| pair.key = substitute_text(&pair.key, values));
        }
        Ast::Index { idx, .. } => {
            let number = (0..values.len()).find(|number| get_placeholder_index(*number) == *idx);
            if let Some(number) = number {
                let index = json::to_text(&values[number]).parse::<i32>();
                *idx = index.map_err(|_| ExpressionError::NonIntegerIndex)?.max(-i32::MAX);
            }
        }
        _ => {}
    }
    get_children_mut(ast).into_iter().try_for_each(|child| substitute(child, values))
}

/// Whether the placeholder for nested expression `number` occurs in `text`.
pub fn occurs_in(text: &str, number: usize) -> bool {
    ['_', '='].iter().any(|suffix| text.contains(&format!("{PLACEHOLDER}{number}{suffix}")))
}

fn substitute_literal(literal: &Json, values: &[Json]) -> Json {
    match &**literal {
        Variable::String(text) => {
            let number = text
                .strip_prefix(PLACEHOLDER)
                .and_then(|suffix| suffix.strip_suffix('=')?.parse().ok());
            let value = number.and_then(|number: usize| values.get(number));
            value.cloned().unwrap_or_else(|| json::string(substitute_text(text, values)))
        }
        Variable::Array(items) => {
            json::array(items.iter().map(|item| substitute_literal(item, values)))
        }
        Variable::Object(members) => {
            json::object(members.iter().map(|(key, value)| {
                (substitute_text(key, values), substitute_literal(value, values))
            }))
        }
        _ => literal.clone(),
    }
}

fn substitute_text(text: &str, values: &[Json]) -> String {
    let mut parts = text.split(PLACEHOLDER);
    let mut output = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let placeholder = part
            .split_once(['_', '='])
            .and_then(|(number, rest)| Some((values.get(number.parse::<usize>().ok()?)?, rest)));
        match placeholder {
            Some((value, rest)) => output.extend([&*json::to_text(value), rest]),
            None => output.extend([PLACEHOLDER, part]),
        }
    }
    output
}
