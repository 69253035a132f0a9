//! The errors of compiling a `{{ }}` expression.

use crate::{jmespath::ExpressionError, request::REQUEST_FIELDS};

pub type Result<T, E = QueryError> = std::result::Result<T, E>;

/// The reason that a policy's expression is rejected.
#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("{{{{ }}}} are nested more than {0} deep")]
    TooDeep(usize),
    #[error("an expression contains more than {0} nested expressions")]
    TooManyNested(usize),
    #[error("{0} is reserved")]
    Reserved(&'static str),
    #[error(r"a {{{{, or a quote inside it, is not closed; write \{{{{ for the text {{{{")]
    Unclosed,
    #[error("the expression must start from a variable, such as request")]
    NoVariable,
    #[error("unknown variable {name}; the variables in scope are {names}")]
    UnknownVariable { name: String, names: String },
    #[error("unknown variable request.{}; a request has {}", .0, REQUEST_FIELDS.replace(' ', ", "))]
    UnknownRequestField(String),
    #[error(transparent)]
    Expression(#[from] ExpressionError),
    #[error("{0}: {1}")]
    InExpression(String, Box<Self>),
}
