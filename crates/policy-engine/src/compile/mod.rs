//! Validates a ClusterPolicy and compiles it into the data structures that `eval` interprets.

mod api_call;
mod comparison;
mod condition;
mod context;
mod dataflow;
mod error;
mod lexer;
mod operation_use;
pub mod placeholders;
mod policy;
mod query;
mod rule;
mod scope;
mod template;
mod url;

pub use self::{
    api_call::{CallTemplate, HeaderError, parse_header_value},
    comparison::{Comparison, OperandError, Operator},
    condition::{Condition, Conditions},
    context::{Entry, INVALID_CONFIG_MAP_NAME, Source},
    lexer::Segment,
    policy::Policy,
    query::{Input, Query},
    rule::{Block, Check, Loop, Rule, Slot},
    scope::{Root, Taint},
    template::{Template, Text},
    url::{Url, VALUE_ENCODE_SET},
};
