//! JMESPath, with Kyverno's functions and with limits on what an expression can cost.

mod ast;
mod error;
mod functions;
mod quoting;

use jmespath::{Context, ErrorReason, ast::Ast};

pub use self::{
    ast::get_children_mut, error::ExpressionError, functions::CONSUME_BUDGET, quoting::Quoting,
};
use crate::Json;

pub const MAX_EXPRESSION_BYTES: usize = 8 << 10;
/// The maximum number of operators. The parser recurses at most once per operator, and has no depth
/// limit.
const MAX_OPERATORS: usize = 256;

/// A checked JMESPath expression.
#[derive(Clone)]
pub struct Expression {
    pub(crate) ast: Ast,
}

impl Expression {
    /// Parses `code`. Rejects invalid syntax, unknown functions and wrong argument counts.
    pub fn parse(code: &str) -> Result<Self, ExpressionError> {
        if code.len() > MAX_EXPRESSION_BYTES {
            return Err(ExpressionError::TooLong(MAX_EXPRESSION_BYTES));
        }
        let mut quoting = Quoting::default();
        let operators = code
            .chars()
            .filter(|&character| quoting.advance(character) && ".*[({!&|<>=".contains(character));
        if operators.count() > MAX_OPERATORS {
            return Err(ExpressionError::TooManyOperators(MAX_OPERATORS));
        }
        let mut ast = jmespath::parse(code)?;
        ast::validate_and_rewrite(&mut ast, 0)?;
        Ok(Self { ast })
    }

    /// Evaluates the expression against `input`. An error contains no data from `input`.
    pub fn search(&self, input: &Json) -> Result<Json, ExpressionError> {
        functions::reset_budget();
        let mut context = Context::new("", &functions::RUNTIME);
        jmespath::interpret(input, &self.ast, &mut context).map_err(|error| match error.reason {
            ErrorReason::Parse(message) => ExpressionError::FunctionFailed(message),
            ErrorReason::Runtime(_) => error.into(),
        })
    }
}
