//! Evaluates a compiled expression against the variables of a rule.

use super::{
    error::EvalError,
    evaluation::{Evaluation, Interrupt, Recoverable, Result},
};
use crate::{
    compile::{Input, Query, placeholders},
    json::{self, Json},
};

/// Returns the result of `query`, which may be null.
pub fn evaluate_query(query: &Query, evaluation: &mut Evaluation) -> Result<Json> {
    try_query(query, evaluation)?.map_err(Interrupt::Error)
}

/// Evaluates `query`. The inner error comes from the expression, and the outer error from a
/// variable that it reads.
pub fn try_query(query: &Query, evaluation: &mut Evaluation) -> Result<Recoverable> {
    if let Some(cached) =
        query.cache_key.and_then(|key| evaluation.variables.result_cache.get(&key))
    {
        return Ok(Ok(cached.clone()));
    }
    let input = match &query.input {
        Input::Single(root) => evaluation.get_variable(*root)?,
        Input::Multiple(roots) => {
            let values = roots.iter().map(|root| evaluation.get_variable(*root));
            json::array(values.collect::<Result<Vec<_>>>()?)
        }
    };
    let result = apply_query(query, &input, evaluation)?;
    if let (Some(key), Ok(result)) = (query.cache_key, &result) {
        evaluation.variables.result_cache.insert(key, result.clone());
    }
    Ok(result)
}

/// Returns the result of `query`, or an error if the result is null.
pub fn evaluate_non_null(query: &Query, evaluation: &mut Evaluation) -> Result<Json> {
    match evaluate_query(query, evaluation)? {
        value if value.is_null() => Err(EvalError::NullResult(query.display_text.clone()).into()),
        value => Ok(value),
    }
}

/// Applies the expression to `input`. The errors are as for [`try_query`].
pub fn apply_query(
    query: &Query,
    input: &Json,
    evaluation: &mut Evaluation,
) -> Result<Recoverable> {
    let Query { expression, nested_queries, display_text, .. } = query;
    let result = if nested_queries.is_empty() {
        expression.search(input)
    } else {
        let values = nested_queries.iter().map(|nested| evaluate_non_null(nested, evaluation));
        let values: Vec<_> = values.collect::<Result<_>>()?;
        let mut substituted = expression.clone();
        placeholders::substitute(&mut substituted.ast, &values)
            .and_then(|()| substituted.search(input))
    };
    Ok(result.map_err(|cause| EvalError::Expression(display_text.clone(), cause).into()))
}
