//! Splits text into literal segments and `{{ }}` expressions, which can be nested.

use super::error::{QueryError, Result};
use crate::jmespath::{ExpressionError, MAX_EXPRESSION_BYTES, Quoting};

const MAX_NESTING_DEPTH: usize = 4;
const MAX_NESTED_COUNT: usize = 16;

/// The prefix of a nested expression's placeholder. The expression's index follows, and then `_` if
/// the result is interpolated into a name or a string, or `=` if the result is a value.
pub const PLACEHOLDER: &str = "__hole";

#[derive(Debug, PartialEq)]
pub enum Segment<T> {
    Text(String),
    Expression(T),
}

/// An expression that is ready for the JMESPath parser.
#[derive(Debug, Default, PartialEq)]
pub struct Source {
    /// The expression as written in the policy, for messages.
    pub source_text: String,
    pub code: String,
    pub nested_queries: Vec<Source>,
}

/// Returns the list index that is the placeholder for nested expression `number`.
pub fn get_placeholder_index(number: usize) -> i32 {
    i32::MAX - number as i32
}

pub fn split_segments(mut rest: &str) -> Result<Vec<Segment<Source>>> {
    let mut segments = Vec::new();
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once("{{") {
        rest = after;
        if let Some(before) = before.strip_suffix('\\') {
            text.extend([before, "{{"]);
            continue;
        }
        text += before;
        if !text.is_empty() {
            segments.push(Segment::Text(std::mem::take(&mut text)));
        }
        segments.push(Segment::Expression(scan_expression(&mut rest, 1)?));
    }
    text += rest;
    if !text.is_empty() {
        segments.push(Segment::Text(text));
    }
    Ok(segments)
}

/// Scans an expression that has no enclosing braces, as in `jmesPath`.
pub fn scan_bare_expression(mut text: &str) -> Result<Source> {
    scan_expression(&mut text, 0)
}

/// Reads up to the `}}` that closes the expression, or at depth 0 to the end.
fn scan_expression(rest: &mut &str, depth: usize) -> Result<Source> {
    if depth > MAX_NESTING_DEPTH {
        return Err(QueryError::TooDeep(MAX_NESTING_DEPTH));
    }
    let start = *rest;
    let mut source = Source::default();
    let mut quoting = Quoting::default();
    let mut open_braces = 0usize;
    loop {
        let source_text = &start[..start.len() - rest.len()];
        if source_text.len() > MAX_EXPRESSION_BYTES {
            return Err(ExpressionError::TooLong(MAX_EXPRESSION_BYTES).into());
        }
        let can_close = depth > 0 && open_braces == 0 && quoting.is_outside();
        if can_close && rest.starts_with("}}") || depth == 0 && rest.is_empty() {
            *rest = rest.strip_prefix("}}").unwrap_or_default();
            source.source_text = source_text.trim().to_owned();
            source.code = source.code.trim().to_owned();
            return Ok(source);
        }
        if let Some(after) = rest.strip_prefix("\\{{") {
            source.code += "{{";
            *rest = after;
        } else if let Some(after) = rest.strip_prefix("{{") {
            *rest = after;
            if source.nested_queries.len() == MAX_NESTED_COUNT {
                return Err(QueryError::TooManyNested(MAX_NESTED_COUNT));
            }
            let nested = scan_expression(rest, depth + 1)?;
            source.code +=
                &format_placeholder(source.nested_queries.len(), quoting, &source.code, rest);
            source.nested_queries.push(nested);
        } else if rest.starts_with(PLACEHOLDER) {
            return Err(QueryError::Reserved(PLACEHOLDER));
        } else {
            let mut characters = rest.chars();
            let character = characters.next().ok_or(QueryError::Unclosed)?;
            match (quoting.advance(character), character) {
                (true, '{') => open_braces += 1,
                (true, '}') => open_braces = open_braces.saturating_sub(1),
                _ => {}
            }
            source.code.push(character);
            *rest = characters.as_str();
        }
    }
}

/// Returns JMESPath code for an AST node that the nested expression's result later replaces.
fn format_placeholder(number: usize, quoting: Quoting, before: &str, after: &str) -> String {
    let continues_name =
        before.ends_with(|character: char| character.is_ascii_alphanumeric() || character == '_');
    let before = before.trim_end();
    if quoting.is_in_json() {
        format!("\"{PLACEHOLDER}{number}=\"")
    } else if !quoting.is_outside() || continues_name || before.ends_with('.') {
        format!("{PLACEHOLDER}{number}_")
    } else if before.ends_with('[') && after.trim_start().starts_with(']') {
        get_placeholder_index(number).to_string()
    } else {
        format!("'{PLACEHOLDER}{number}='")
    }
}
