//! Finds the values that a text assigns to credential names, in any common config or script syntax.

use std::{ops::Range, sync::LazyLock};

use regex::Regex;

use super::{
    names::{CredentialName, KEYWORD},
    values::{self, ValueFilter},
};

/// The separator between a name and its value if both are fields: `name: X`, then `value: y`.
static VALUE_FIELD: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"^(\\*["'])?[[:space:],]*(\\*["'])?(?i-u:value)(\\*["'])?[ \t]*[:=][ \t]*"#;
    Regex::new(pattern).expect("the pattern is constant")
});

/// The equivalent separator in XML: `<name>X</name><value>y</value>`.
static VALUE_ELEMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("^</(name|key)>[[:space:]]*<(value|string)>").expect("the pattern is constant")
});

/// The terminator of an unquoted value.
#[derive(Clone, Copy, PartialEq)]
enum Terminator {
    /// A config file's `name = value`.
    LineEnd,
    /// A flag, or an assignment within a command.
    Whitespace,
    /// A member of a JSON object or a YAML flow mapping.
    Comma,
    /// A query parameter, a connection string's part, a shell default or an XML element.
    Delimiter(char),
}

/// Appends the byte range of each assigned credential in `text` to `spans`.
pub fn find_assigned_values(text: &str, spans: &mut Vec<Range<usize>>) {
    let is_name_character =
        |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    let is_multiline = text.contains('\n');
    let mut offset = 0;
    while let Some(keyword) = KEYWORD.find_at(text, offset) {
        let name_start =
            offset + text[offset..keyword.start()].trim_end_matches(is_name_character).len();
        let after = text[keyword.end()..].trim_start_matches(is_name_character);
        offset = text.len() - after.len();
        let occurrence =
            NameOccurrence { before: &text[..name_start], name: &text[name_start..offset], after };
        if let Some((value, terminator)) = occurrence.parse_separator(is_multiline)
            && let Some(name) = CredentialName::parse(occurrence.name)
            && let Some(range) = occurrence.find_value(value, terminator, name.filter)
        {
            let value_start = text.len() - value.len();
            offset = value_start + range.end;
            spans.push(value_start + range.start..offset);
        }
    }
}

/// One occurrence of a name, with the text on either side.
struct NameOccurrence<'a> {
    before: &'a str,
    name: &'a str,
    after: &'a str,
}

impl<'a> NameOccurrence<'a> {
    /// Returns the text from the start of the value, or `None` if nothing is assigned to the name here.
    fn parse_separator(&self, is_multiline: bool) -> Option<(&'a str, Terminator)> {
        let Self { before, name, after } = *self;
        if before.ends_with("${") {
            let default = after.strip_prefix(":-").or_else(|| after.strip_prefix(":="))?;
            return Some((default, Terminator::Delimiter('}')));
        }
        if before.ends_with('$') {
            return None;
        }
        if let Some(tag_end) = VALUE_ELEMENT.find(values::truncate(after)) {
            return Some((&after[tag_end.end()..], Terminator::Delimiter('<')));
        }
        if before.ends_with('<') && after.starts_with('>') {
            let content = &after[1..];
            let is_element = content.starts_with("<![CDATA[")
                || values::truncate(content).contains(&format!("</{name}>"));
            return is_element.then_some(match content.strip_prefix("<![CDATA[") {
                Some(content) => (content, Terminator::Delimiter(']')),
                None => (content, Terminator::Delimiter('<')),
            });
        }
        if let Some(field) = VALUE_FIELD.find(values::truncate(after)) {
            let terminator =
                if field.as_str().contains(',') { Terminator::Comma } else { Terminator::LineEnd };
            return Some((&after[field.end()..], terminator));
        }
        let unquoted = after.trim_start_matches('\\').strip_prefix(['"', '\'']);
        match unquoted.filter(|_| before.ends_with(['"', '\''])) {
            Some(rest) => self.parse_after_quoted_name(rest),
            None => self.parse_after_bare_name(is_multiline),
        }
    }

    fn parse_after_quoted_name(&self, rest: &'a str) -> Option<(&'a str, Terminator)> {
        let rest = trim_spaces(rest.trim_start_matches(']'));
        // As in `define('DB_PASSWORD', 'value')`.
        let is_argument = self.before[..self.before.len() - 1].ends_with('(');
        let argument = rest.strip_prefix(',').map(trim_spaces);
        let argument = argument.filter(|value| is_argument && value.starts_with(['"', '\'']));
        let value = argument.or_else(|| strip_operator(rest)).or_else(|| rest.strip_prefix(':'))?;
        Some((trim_spaces(value), Terminator::Comma))
    }

    fn parse_after_bare_name(&self, is_multiline: bool) -> Option<(&'a str, Terminator)> {
        let Self { before, name, after } = *self;
        let rest = trim_spaces(after);
        let is_line_start = is_line_start(before, "#;-/");
        if let Some(value) = strip_operator(rest) {
            let terminator = match before.trim_end_matches(' ').chars().next_back() {
                _ if is_line_start => Terminator::LineEnd,
                Some('?' | '&') if !before.ends_with(' ') => Terminator::Delimiter('&'),
                Some(';') => Terminator::Delimiter(';'),
                _ => Terminator::Whitespace,
            };
            // In a command, `PASSWORD= run` assigns nothing.
            let allows_whitespace = is_line_start || rest.len() < after.len();
            return Some((if allows_whitespace { trim_spaces(value) } else { value }, terminator));
        }
        if let Some(value) = rest.strip_prefix(':') {
            // Without whitespace, the value is an image tag, a port or a part of an ARN.
            let has_whitespace = value.starts_with([' ', '\t']);
            let is_property = is_line_start && name.to_ascii_lowercase().ends_with("password");
            if !has_whitespace && !is_property {
                return None;
            }
            let value = trim_spaces(value);
            return match before.trim_end_matches(' ').chars().next_back() {
                _ if is_line_start => Some((value, Terminator::LineEnd)),
                Some('{' | ',') => Some((value, Terminator::Comma)),
                // Anything else is prose, as in `invalid token: try again`.
                _ => is_single_word(values::strip_auth_scheme(value))
                    .then_some((value, Terminator::Whitespace)),
            };
        }
        let is_flag = name.starts_with('-') && !rest.starts_with('-');
        // As in `requirepass value`, or SQL's `PASSWORD 'value'`.
        let is_directive = is_multiline && self::is_line_start(before, "") && is_single_word(rest)
            || name.eq_ignore_ascii_case("requirepass")
            || name.eq_ignore_ascii_case("password") && rest.starts_with('\'');
        (rest.len() < after.len() && (is_flag || is_directive))
            .then_some((rest, Terminator::Whitespace))
    }

    /// Returns the range of the value that `text` starts with, if `filter` matches it.
    fn find_value(
        &self,
        text: &str,
        terminator: Terminator,
        filter: ValueFilter,
    ) -> Option<Range<usize>> {
        let examined = &text[..text.floor_char_boundary(filter.get_examined_len())];
        let first_line = examined.lines().next()?;
        if is_block_header(first_line) {
            let line_start = self.before.rfind('\n').map_or(0, |index| index + 1);
            let range = find_block(text, self.before.len() - line_start)?;
            return filter.matches(&text[range.clone()]).then_some(range);
        }
        let value = &examined[parse_value(examined, terminator)];
        if find_opening_quote(text).is_none() {
            let first_item = value.split([',', ';', ' ']).next().unwrap_or_default();
            // A list of strings on one line, as in TOML, is redacted as one value.
            let is_list = terminator == Terminator::LineEnd && filter != ValueFilter::NotObjectName;
            let is_structure = ["{", "[", "(", "\\", "#"].contains(&first_item)
                || value.starts_with("[\"") && !is_list
                || ["{\"", "{}", "[]", "{\\", "[\\", "[{"]
                    .iter()
                    .any(|start| value.starts_with(start));
            // A reference such as `$(cat file)` extends beyond the terminator.
            let is_reference = value.starts_with(['$', '{', '`', '<'])
                && !ValueFilter::Password
                    .matches(first_line.trim_end_matches(['"', '\'', ';', ',']));
            let without_comment = value.split(" #").next().unwrap_or_default();
            if is_structure
                || is_reference
                || values::is_boolean_or_null(first_item)
                || !filter.matches(without_comment)
            {
                return None;
            }
        } else if !filter.matches(value) {
            return None;
        }
        Some(parse_value(text, terminator))
    }
}

/// Returns the range of the value that `text` starts with, without quotes or a scheme such as `Bearer`.
fn parse_value(text: &str, terminator: Terminator) -> Range<usize> {
    if let Some(quote) = find_opening_quote(text) {
        let content = &text[quote.len()..];
        let len = find_closing_quote(content, quote).unwrap_or(content.len());
        return quote.len()..quote.len() + len;
    }
    let value = values::strip_auth_scheme(text);
    let is_end = |character: char| match (character, terminator) {
        ('\n' | '\r', _) => true,
        (_, Terminator::LineEnd) => false,
        (_, Terminator::Delimiter(delimiter)) if character == delimiter => true,
        (_, Terminator::Delimiter('<' | ']' | '}')) => false,
        (_, Terminator::Comma) => ",}]".contains(character),
        ('"' | '\'', _) => true,
        (_, Terminator::Delimiter(';')) => false,
        _ => character.is_whitespace(),
    };
    let mut len = value.find(is_end).unwrap_or(value.len());
    // A backslash at the end of a line continues the value.
    while terminator == Terminator::LineEnd && value[..len].ends_with('\\') && len < value.len() {
        let next_line = value[len..].trim_start_matches(['\r', '\n']);
        len = value.len() - next_line.len() + next_line.find(is_end).unwrap_or(next_line.len());
    }
    let start = text.len() - value.len();
    start..start + value[..len].trim_end().len()
}

fn find_opening_quote(text: &str) -> Option<&'static str> {
    ["\"\"\"", "'''", "\\\"", "\"", "'"].into_iter().find(|quote| text.starts_with(quote))
}

/// Returns the offset of the first `quote` that is not escaped by a backslash, or by doubling as in
/// YAML and SQL.
fn find_closing_quote(content: &str, quote: &str) -> Option<usize> {
    let mut offset = 0;
    loop {
        let index = offset + content[offset..].find(quote)?;
        offset = index + quote.len();
        let backslash_count = index - content[..index].trim_end_matches('\\').len();
        if quote == "'" && content[offset..].starts_with('\'') {
            offset += 1;
        } else if backslash_count.is_multiple_of(if quote == "\\\"" { 4 } else { 2 }) {
            return Some(index);
        }
    }
}

/// Whether `line` opens a YAML block scalar, as `|-` does.
fn is_block_header(line: &str) -> bool {
    let indicators = line.trim_end().strip_prefix(['|', '>']);
    indicators.is_some_and(|text| {
        text.len() <= 2 && text.bytes().all(|byte| b"+-123456789".contains(&byte))
    })
}

/// Returns the lines after the first that are indented further than `key_column`.
fn find_block(text: &str, key_column: usize) -> Option<Range<usize>> {
    let start = text.find('\n')? + 1;
    let is_content = |line: &&str| {
        line.trim().is_empty() || line.len() - line.trim_start_matches(' ').len() > key_column
    };
    let len: usize = text[start..].split_inclusive('\n').take_while(is_content).map(str::len).sum();
    let block = text[start..start + len].trim_end();
    Some(start + block.len() - block.trim_start().len()..start + block.len())
}

/// Strips `=`, `=>` or `:=`, but not a comparison.
fn strip_operator(text: &str) -> Option<&str> {
    let value = ["=>", ":=", "="].iter().find_map(|operator| text.strip_prefix(operator))?;
    (!value.starts_with("= ") && !value.starts_with("~ ")).then_some(value)
}

/// Whether only indentation, `export` and characters of `markers` precede a name on its line.
fn is_line_start(before: &str, markers: &str) -> bool {
    let is_skipped =
        |character| matches!(character, ' ' | '\t' | '\u{feff}') || markers.contains(character);
    let before = before.strip_suffix("export ").unwrap_or(before).trim_end_matches(is_skipped);
    before.is_empty() || before.ends_with('\n')
}

/// Whether `text` is quoted, or has one word before the end of its line or of an enclosing string.
fn is_single_word(text: &str) -> bool {
    let line = values::truncate(text).split(['\n', '"', '\'']).next().unwrap_or_default();
    !line.split(" #").next().unwrap_or_default().trim_end().contains([' ', '\t'])
}

fn trim_spaces(text: &str) -> &str {
    text.trim_start_matches([' ', '\t'])
}
