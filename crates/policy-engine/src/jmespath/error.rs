//! The errors of parsing and evaluating an expression. None contains data from the input.

use jmespath::{ErrorReason, JmespathError, RuntimeError};

use crate::{json::ValueError, pattern::PatternTooLongError};

/// The reason that an expression cannot be parsed or evaluated.
#[derive(PartialEq, Debug, thiserror::Error)]
pub enum ExpressionError {
    /// The expression is longer than this number of bytes.
    #[error("an expression is over {} KiB; split it into variables", .0 >> 10)]
    TooLong(usize),
    /// The expression has more than this number of operators.
    #[error("the expression has over {0} operators; split it into variables")]
    TooManyOperators(usize),
    /// The AST is deeper than this limit.
    #[error("the expression is nested more than {0} deep; split it into variables")]
    TooDeep(usize),
    /// The one-based position of a syntax error, and the parser's message.
    #[error("syntax error at character {0}: {1}")]
    Syntax(usize, String),
    /// A slice has the step 0.
    #[error("invalid value: the step of a slice cannot be 0")]
    ZeroSliceStep,
    /// A nested expression that is used as a list index returned another value.
    #[error("an index is not an integer")]
    NonIntegerIndex,
    /// No function has this name.
    #[error("unknown function {0}")]
    UnknownFunction(String),
    /// The expected and the actual argument count of a call.
    #[error("invalid arity: expected {0} arguments, found {1}")]
    Arity(usize, usize),
    /// The one-based position of an argument, its expected type and its actual type.
    #[error("invalid type: argument {0} must be {1}, not {2}")]
    ArgumentType(usize, String, String),
    /// The expected and the actual type of a sort key.
    #[error("invalid type: the key must be {0}, not {1}")]
    KeyType(String, String),
    /// An expression reference is not the argument of a function that accepts one.
    #[error("invalid type: only map, sort_by, min_by and max_by take a &")]
    MisplacedReference,
    /// The reason that a literal regular expression does not compile.
    #[error("invalid value: argument 1 is not a regular expression: {0}")]
    InvalidRegex(String),
    /// The name of a function, and the reason that a call to it is invalid.
    #[error("{0}(): {1}")]
    InvalidCall(String, Box<Self>),
    /// A function failed at run time. The interpreter passes on only the message.
    #[error("{0}")]
    FunctionFailed(String),
}

/// The reason that a custom function fails. Argument indexes are zero-based.
#[derive(Debug, thiserror::Error)]
pub enum FunctionError {
    #[error("invalid type: argument {} must be {expected}, not {actual}", .index + 1)]
    ArgumentType { index: usize, expected: &'static str, actual: String },
    #[error("invalid value: argument {} is not {}", .0 + 1, .1)]
    ArgumentValue(usize, &'static str),
    #[error("invalid type: an operand is not a number, quantity or duration")]
    NotAnAmount,
    #[error("invalid type: the operands' units are incompatible")]
    UnitMismatch,
    #[error("invalid value: the result is out of range, or a division by zero")]
    OutOfRange,
    #[error("invalid value: the time is out of range")]
    TimeOutOfRange,
    #[error(transparent)]
    Value(#[from] ValueError),
    #[error(transparent)]
    Pattern(#[from] PatternTooLongError),
}

impl From<JmespathError> for ExpressionError {
    fn from(error: JmespathError) -> Self {
        use RuntimeError::{
            InvalidReturnType, InvalidSlice, InvalidType, NotEnoughArguments, TooManyArguments,
            UnknownFunction,
        };
        let runtime = match error.reason {
            ErrorReason::Runtime(runtime) => runtime,
            ErrorReason::Parse(message) => {
                let message =
                    message.replace(" nud ", " ").replace(" led ", " ").replace(" --", ",");
                return Self::Syntax(error.offset + 1, message);
            }
        };
        match runtime {
            InvalidSlice => Self::ZeroSliceStep,
            UnknownFunction(name) => Self::UnknownFunction(name),
            TooManyArguments { expected, actual } | NotEnoughArguments { expected, actual } => {
                Self::Arity(expected, actual)
            }
            InvalidType { expected, actual, position } => {
                Self::ArgumentType(position + 1, expected, actual)
            }
            InvalidReturnType { expected, actual, .. } => Self::KeyType(expected, actual),
        }
    }
}
