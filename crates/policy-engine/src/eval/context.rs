//! Loads a context entry when an expression first reads it.

use super::{
    api_call::render_call,
    error::EvalError,
    evaluation::{Evaluation, Interrupt, Recoverable, Result},
    fetch::Fetch,
    query::{apply_query, try_query},
    template::{render_template, render_text},
};
use crate::{
    call::is_object_name,
    compile::{Entry, Source, Template},
    json::Json,
};

pub fn load_entry(entry: &Entry, slot: usize, evaluation: &mut Evaluation) -> Result<Json> {
    let loaded = match (compute_entry(entry, slot, evaluation), &entry.default) {
        (Ok(Ok(value)), default) if !value.is_null() || default.is_none() => Ok(value),
        (Ok(_), Some(default)) => render_template(default, evaluation),
        (computed, _) => computed.and_then(|result| result.map_err(Interrupt::Error)),
    };
    loaded.map_err(|interrupt| match interrupt {
        // An error from a dependency already names the entry that failed.
        Interrupt::Error(cause) if !matches!(*cause, EvalError::ContextEntry { .. }) => {
            EvalError::ContextEntry { name: entry.name.clone(), cause }.into()
        }
        other => other,
    })
}

/// `default` replaces the inner error. The outer error means that the call cannot be rendered. A
/// requester could cause that deliberately, so `default` does not apply to it.
fn compute_entry(entry: &Entry, slot: usize, evaluation: &mut Evaluation) -> Result<Recoverable> {
    let value = match &entry.source {
        Source::Call(call) => evaluation.get_or_request_reply(slot, |evaluation| {
            Ok(Fetch::Call(Box::new(render_call(call, evaluation)?)))
        })?,
        Source::ConfigMap { namespace, name } => {
            evaluation.get_or_request_reply(slot, |evaluation| {
                let (namespace, name) =
                    (render_text(namespace, evaluation)?, render_text(name, evaluation)?);
                match is_object_name(&namespace) && is_object_name(&name) {
                    true => Ok(Fetch::ConfigMap { namespace, name }),
                    false => Err(EvalError::InvalidConfigMapName.into()),
                }
            })?
        }
        Source::Value(Template::SingleExpression(query)) => try_query(query, evaluation)?,
        Source::Value(template) => Ok(render_template(template, evaluation)?),
    };
    match (value, &entry.transform) {
        (Ok(value), Some(transform)) => apply_query(transform, &value, evaluation),
        (value, _) => Ok(value),
    }
}
