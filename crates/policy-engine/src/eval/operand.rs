//! Splits a rendered operand into elements, and traces which text comes from the request.

use super::{
    evaluation::{Evaluation, Result},
    query::evaluate_non_null,
};
use crate::{
    compile::{Segment, Template, Text},
    json::{self, Json},
    operators::{Element, Source, Split, split_items},
};

/// Returns the elements of `operand`, which is the rendered `template`.
pub fn split_operand(
    template: &Template,
    operand: &Json,
    split: Split,
    evaluation: &mut Evaluation,
) -> Result<Vec<Element>> {
    if !evaluation.is_request_data(template.get_taint()) {
        return Ok(split_items(operand, split, Source::Trusted));
    }
    match (template, operand.as_array()) {
        (Template::List(templates), Some(items)) if split != Split::None => {
            let pairs = templates.iter().zip(items);
            pairs.map(|(template, item)| trace_item(template, item, evaluation)).collect()
        }
        (Template::Text(_), _) if template.get_taint().direct || split != Split::ListOrJsonText => {
            Ok(vec![trace_item(template, operand, evaluation)?])
        }
        _ => Ok(split_items(operand, split, Source::Request)),
    }
}

fn trace_item(template: &Template, value: &Json, evaluation: &mut Evaluation) -> Result<Element> {
    let source = match template {
        _ if !evaluation.is_request_data(template.get_taint()) => Source::Trusted,
        Template::Text(text) => Source::Mixed(render_segments(text, evaluation)?),
        _ => Source::Request,
    };
    Ok(Element { value: value.clone(), source })
}

fn render_segments(text: &Text, evaluation: &mut Evaluation) -> Result<Vec<(String, bool)>> {
    let segments = text.0.iter().map(|segment| match segment {
        Segment::Text(text) => Ok((text.clone(), false)),
        Segment::Expression(query) => {
            let text = json::to_text(&*evaluate_non_null(query, evaluation)?).into_owned();
            Ok((text, evaluation.is_request_data(query.origin.taint)))
        }
    });
    segments.collect()
}
