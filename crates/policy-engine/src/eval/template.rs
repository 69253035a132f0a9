//! Renders text and JSON templates.

use super::{
    evaluation::{Evaluation, Interrupt, Result},
    query::evaluate_non_null,
};
use crate::{
    compile::{Query, Segment, Template, Text},
    json::{self, Budget, Json},
};

pub fn render_text(text: &Text, evaluation: &mut Evaluation) -> Result<String> {
    interpolate(text, |query| evaluate_non_null(query, evaluation))
}

/// Renders a denial message. The denial applies even if an expression fails, so the message shows
/// that expression's source text instead.
pub fn render_message(text: &Text, evaluation: &mut Evaluation) -> Result<String> {
    let message = interpolate(text, |query| match evaluate_non_null(query, evaluation) {
        Err(Interrupt::Error(_)) => Ok(json::string(query.display_text.clone())),
        other => other,
    });
    match message {
        Err(Interrupt::Error(error)) => Ok(error.to_string()),
        other => other,
    }
}

fn interpolate(text: &Text, mut evaluate: impl FnMut(&Query) -> Result<Json>) -> Result<String> {
    let mut budget = Budget::FULL;
    let mut output = String::new();
    for segment in &text.0 {
        match segment {
            Segment::Text(text) => output += text,
            Segment::Expression(query) => {
                let value = evaluate(query)?;
                budget.consume_value(&value, 0)?;
                output += &json::to_text(&value);
            }
        }
    }
    Ok(output)
}

pub fn render_template(template: &Template, evaluation: &mut Evaluation) -> Result<Json> {
    match template {
        Template::Constant(value) => Ok(value.clone()),
        Template::SingleExpression(query) => evaluate_non_null(query, evaluation),
        _ => build_json(template, evaluation, &mut { Budget::FULL }, 0),
    }
}

fn build_json(
    template: &Template,
    evaluation: &mut Evaluation,
    budget: &mut Budget,
    depth: usize,
) -> Result<Json> {
    let leaf = match template {
        Template::Constant(value) => value.clone(),
        Template::SingleExpression(query) => evaluate_non_null(query, evaluation)?,
        Template::Text(text) => json::string(render_text(text, evaluation)?),
        Template::List(items) => {
            let items = items.iter().map(|item| build_json(item, evaluation, budget, depth + 1));
            return Ok(json::array(items.collect::<Result<Vec<_>>>()?));
        }
        Template::Object(members) => {
            let members = members.iter().map(|(key, value)| {
                let key = render_text(key, evaluation)?;
                Ok((key, build_json(value, evaluation, budget, depth + 1)?))
            });
            return Ok(json::object(members.collect::<Result<Vec<_>>>()?));
        }
    };
    budget.consume_value(&leaf, depth)?;
    Ok(leaf)
}
