//! The errors of evaluating a rule.

use hyper::http::uri::InvalidUri;

use crate::{
    call::CallError,
    compile::{HeaderError, INVALID_CONFIG_MAP_NAME, OperandError},
    jmespath::ExpressionError,
    json::ValueError,
    pattern::PatternTooLongError,
    request::RequestError,
};

/// An error that is cached with its slot or reply. The pointer keeps successful results small.
pub type SharedError = std::sync::Arc<EvalError>;

/// The reason that a rule cannot be evaluated. The admission response includes the message.
#[derive(Debug, thiserror::Error)]
pub enum EvalError {
    #[error("context entry {name}: {cause}")]
    ContextEntry { name: String, cause: SharedError },
    #[error("{0}: {1}")]
    Expression(String, ExpressionError),
    #[error("{0} is null; if the value is optional, add a default with ||")]
    NullResult(String),
    #[error("{action}: {cause}")]
    Call { action: String, cause: CallError },
    #[error("{action}: timed out at the webhook's deadline")]
    CallTimeout { action: String },
    #[error("{field}: {operator} cannot compare {} in key with {} in value", .types[0], .types[1])]
    Incomparable { field: String, operator: &'static str, types: [&'static str; 2] },
    #[error("the rule needs over {0} calls; send the list in a single call")]
    TooManyCalls(usize),
    #[error("foreach timed out at the webhook's deadline")]
    LoopTimeout,
    #[error("{INVALID_CONFIG_MAP_NAME}")]
    InvalidConfigMapName,
    #[error("{0} would change the structure of the URL's path, so no call is made")]
    InvalidPathSegment(String),
    #[error("the URL is not valid: {0}")]
    InvalidUrl(InvalidUri),
    #[error("the URL is over {} KiB; send the data in a POST", .0 >> 10)]
    UrlTooLong(usize),
    #[error("the data is over {} MiB", .0 >> 20)]
    BodyTooLarge(usize),
    #[error("a key is an object; apply keys() or values()")]
    ObjectKey,
    #[error(transparent)]
    Header(#[from] HeaderError),
    #[error(transparent)]
    Operand(#[from] OperandError),
    #[error(transparent)]
    Pattern(#[from] PatternTooLongError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Value(#[from] ValueError),
}
