//! The functions that expressions can call: JMESPath's own, and Kyverno's common ones.

mod arithmetic;
mod collections;
mod regex;
mod text;
mod time;
mod version;

use std::{borrow::Cow, cell::Cell, collections::BTreeMap, sync::LazyLock};

use jmespath::{
    Context, DEFAULT_RUNTIME, ErrorReason, JmespathError, Runtime, RuntimeError, Variable, ast::Ast,
};

use super::error::{ExpressionError, FunctionError};
use crate::json::{self, Budget, Json};

/// The name of an identity function whose result consumes the budget. The name is not valid
/// JMESPath, so a policy cannot call it.
pub const CONSUME_BUDGET: &str = "[]";

/// The standard functions that the `jmespath` crate implements correctly.
const STANDARD_FUNCTIONS: &str = "abs ceil contains ends_with floor keys length map max max_by \
    merge min min_by not_null reverse sort sort_by starts_with to_array to_string type values";

/// A name, the number of arguments, and the body.
type Definition = (&'static str, usize, fn(Arguments) -> FunctionResult);
type FunctionResult = Result<Json, FunctionError>;

thread_local! {
    /// Thread-local because the interpreter accepts no caller state. The interpreter never yields.
    static BUDGET: Cell<Budget> = const { Cell::new(Budget::FULL) };
}

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut runtime = Runtime::new();
    for name in STANDARD_FUNCTIONS.split(' ') {
        let Some(function) = DEFAULT_RUNTIME.get_function(name) else { continue };
        let call = move |values: &[Json], context: &mut Context<'_>| {
            finish_call(name, function.evaluate(values, context))
        };
        runtime.register_function(name, Box::new(call));
    }
    let identity: &[Definition] = &[(CONSUME_BUDGET, 1, |arguments| Ok(arguments.0[0].clone()))];
    let custom = [
        identity,
        arithmetic::DEFINITIONS,
        collections::DEFINITIONS,
        regex::DEFINITIONS,
        text::DEFINITIONS,
        time::DEFINITIONS,
        version::DEFINITIONS,
    ];
    for (name, expected, body) in custom.concat() {
        let call = move |values: &[Json], _: &mut Context<'_>| {
            if values.len() != expected {
                let arity_error = RuntimeError::TooManyArguments { expected, actual: values.len() };
                return Err(JmespathError::new("", 0, ErrorReason::Runtime(arity_error)));
            }
            finish_call(name, body(Arguments(values)).map_err(wrap_error))
        };
        runtime.register_function(name, Box::new(call));
    }
    runtime
});

pub fn reset_budget() {
    BUDGET.set(Budget::FULL);
}

/// Fails if `count` items of `bytes_each` bytes would exceed the budget. Called before the result
/// is allocated.
fn check_budget(count: usize, bytes_each: usize) -> Result<(), FunctionError> {
    Ok(BUDGET.get().consume_bytes(count.saturating_mul(bytes_each))?)
}

/// Wraps `error` in `ErrorReason::Parse`, the only library error that carries arbitrary text.
fn wrap_error(error: impl ToString) -> JmespathError {
    JmespathError::new("", 0, ErrorReason::Parse(error.to_string()))
}

/// Consumes the budget for a function's result, or adds the function's `name` to its error.
fn finish_call(name: &str, result: Result<Json, JmespathError>) -> Result<Json, JmespathError> {
    let value = result.map_err(|error| match &error.reason {
        ErrorReason::Parse(message) => wrap_error(format!("{name}(): {message}")),
        ErrorReason::Runtime(RuntimeError::TooManyArguments { .. })
        | ErrorReason::Runtime(RuntimeError::NotEnoughArguments { .. }) => error,
        ErrorReason::Runtime(_) => {
            wrap_error(format!("{name}(): {}", ExpressionError::from(error)))
        }
    })?;
    let mut budget = BUDGET.get();
    budget.consume_value(&value, 0).map_err(wrap_error)?;
    BUDGET.set(budget);
    match &*value {
        Variable::Number(number) if number.is_f64() => {
            Ok(number.as_f64().and_then(json::to_exact_integer).map_or(value, json::integer))
        }
        _ => Ok(value),
    }
}

/// Validates a call's function name, argument count and literal regular expression at compile time.
pub fn validate_call(name: &str, arguments: &[Ast]) -> Result<(), ExpressionError> {
    let add_name = |cause| ExpressionError::InvalidCall(name.to_owned(), Box::new(cause));
    let function = RUNTIME
        .get_function(name)
        .ok_or_else(|| ExpressionError::UnknownFunction(name.to_owned()))?;
    // The library keeps its signatures private, but counts the arguments before it reads them.
    let dry_run =
        function.evaluate(&vec![json::null(); arguments.len()], &mut Context::new("", &RUNTIME));
    if let Err(error @ JmespathError { reason: ErrorReason::Runtime(_), .. }) = dry_run {
        return Err(add_name(error.into()));
    }
    match arguments.first() {
        Some(Ast::Literal { value, .. }) if name.starts_with("regex_") => {
            regex::validate_pattern(&json::to_text(value)).map_err(add_name)
        }
        _ => Ok(()),
    }
}

/// The arguments of a call, whose count matches the function's definition. An error names only an
/// argument's position and type, because the value can come from a reply.
#[derive(Clone, Copy)]
struct Arguments<'a>(&'a [Json]);

impl<'a> Arguments<'a> {
    fn build_type_error(self, index: usize, expected: &'static str) -> FunctionError {
        let actual = self.0[index].get_type().to_string();
        FunctionError::ArgumentType { index, expected, actual }
    }

    fn get_string(self, index: usize) -> Result<&'a str, FunctionError> {
        let string = self.0[index].as_string().map(String::as_str);
        string.ok_or_else(|| self.build_type_error(index, "string"))
    }

    /// A string, or a number as text.
    fn get_text(self, index: usize) -> Result<Cow<'a, str>, FunctionError> {
        match &*self.0[index] {
            value @ (Variable::String(_) | Variable::Number(_)) => Ok(json::to_text(value)),
            _ => Err(self.build_type_error(index, "string|number")),
        }
    }

    fn get_number(self, index: usize) -> Result<f64, FunctionError> {
        self.0[index].as_number().ok_or_else(|| self.build_type_error(index, "number"))
    }

    fn get_integer(self, index: usize) -> Result<i64, FunctionError> {
        json::to_exact_integer(self.get_number(index)?)
            .ok_or(FunctionError::ArgumentValue(index, "an integer"))
    }

    fn get_array(self, index: usize) -> Result<&'a [Json], FunctionError> {
        let array = self.0[index].as_array().map(Vec::as_slice);
        array.ok_or_else(|| self.build_type_error(index, "array"))
    }

    fn get_object(self, index: usize) -> Result<&'a BTreeMap<String, Json>, FunctionError> {
        self.0[index].as_object().ok_or_else(|| self.build_type_error(index, "object"))
    }
}
