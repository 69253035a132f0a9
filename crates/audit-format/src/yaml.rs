//! A YAML emitter whose output has the same value in every YAML 1.1 and 1.2 parser.
//!
//! The file of an unchanged object must stay byte-identical, so the format cannot depend on a
//! library's version.

use std::fmt::Write;

use serde_json::{Map, Number, Value};

use crate::text::is_unprintable;

/// The keys that are written first in a document. All other keys follow in byte order.
const LEADING_KEYS: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// Plain scalars that some parser resolves to a boolean, null or a number, compared
/// case-insensitively.
const KEYWORDS: [&str; 12] =
    ["y", "n", "yes", "no", "on", "off", "true", "false", "null", "nan", "inf", "infinity"];

/// A key of more bytes than this needs the explicit `?` form, because parsers look ahead only 1,024
/// characters.
const MAX_IMPLICIT_KEY_LEN: usize = 1000;

pub type Fields<'a> = Vec<(&'a str, &'a Value)>;

pub fn render(document: &Map<String, Value>) -> String {
    render_with_comments(document, &|_| None)
}

/// Returns the comment to write after a single-line string value, if any.
pub type CommentLookup<'a> = &'a dyn Fn(&str) -> Option<&'static str>;

pub fn render_with_comments(document: &Map<String, Value>, get_comment: CommentLookup) -> String {
    let mut emitter = Emitter { output: String::with_capacity(1024), get_comment };
    emitter.write_mapping(&sort_top_level_fields(document), 0);
    emitter.output
}

/// Returns the top-level fields of `document` in output order.
pub fn sort_top_level_fields(document: &Map<String, Value>) -> Fields<'_> {
    let mut fields = sort_fields(document);
    fields.sort_by_key(|(key, _)| {
        LEADING_KEYS.iter().take_while(|leading_key| *leading_key != key).count()
    });
    fields
}

/// Returns the fields of a nested `mapping` in output order.
pub fn sort_fields(mapping: &Map<String, Value>) -> Fields<'_> {
    let mut fields: Fields = mapping.iter().map(|(key, value)| (key.as_str(), value)).collect();
    fields.sort_unstable_by_key(|(key, _)| *key);
    fields
}

/// The caller of each method has already written the indentation. The methods for mappings,
/// sequences, values and block scalars end with a newline.
struct Emitter<'a> {
    output: String,
    get_comment: CommentLookup<'a>,
}

impl Emitter<'_> {
    fn write_mapping(&mut self, fields: &Fields, column: usize) {
        for (index, (key, value)) in fields.iter().enumerate() {
            if index > 0 {
                self.write_indent(column);
            }
            self.write_key(key, column);
            match value {
                Value::Object(fields) if !fields.is_empty() => self.start_line(column + 2),
                Value::Array(items) if !items.is_empty() => self.start_line(column),
                _ => self.output.push(' '),
            }
            self.write_value(value, if value.is_array() { column } else { column + 2 });
        }
    }

    fn write_key(&mut self, key: &str, column: usize) {
        let start = self.output.len();
        self.write_flow_scalar(key);
        if self.output.len() - start > MAX_IMPLICIT_KEY_LEN {
            self.output.insert_str(start, "? ");
            self.start_line(column);
        }
        self.output.push(':');
    }

    /// `column` is the indentation of the value's continuation lines.
    fn write_value(&mut self, value: &Value, column: usize) {
        match value {
            Value::Object(fields) if !fields.is_empty() => {
                return self.write_mapping(&sort_fields(fields), column);
            }
            Value::Array(items) if !items.is_empty() => return self.write_sequence(items, column),
            Value::String(text) if is_block_scalar_safe(text) => {
                return self.write_block_scalar(text, column);
            }
            Value::String(text) => {
                self.write_flow_scalar(text);
                if let Some(comment) = (self.get_comment)(text) {
                    self.output.extend([" # ", comment]);
                }
            }
            Value::Number(number) => self.write_number(number),
            other => self.write_formatted(format_args!("{other}")),
        }
        self.output.push('\n');
    }

    fn write_sequence(&mut self, items: &[Value], column: usize) {
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.write_indent(column);
            }
            self.output.push_str("- ");
            self.write_value(item, column + 2);
        }
    }

    fn write_block_scalar(&mut self, text: &str, column: usize) {
        self.output.push_str(if text.starts_with([' ', '\t', '\n']) { "|2" } else { "|" });
        let (lines, chomping) = match text.strip_suffix('\n') {
            None => (text, "-\n"),
            Some(lines) if lines.ends_with('\n') => (lines, "+\n"),
            Some(lines) => (lines, "\n"),
        };
        self.output.push_str(chomping);
        for line in lines.split('\n') {
            if !line.is_empty() {
                self.write_indent(column);
                self.output.push_str(line);
            }
            self.output.push('\n');
        }
    }

    fn write_flow_scalar(&mut self, text: &str) {
        let is_printable = !text.contains(is_unprintable);
        if is_printable && is_plain_scalar_safe(text) {
            self.output.push_str(text);
        } else if is_printable && text.contains(['"', '\\']) {
            self.write_formatted(format_args!("'{}'", text.replace('\'', "''")));
        } else {
            self.output.push('"');
            text.chars().for_each(|character| self.write_escaped_char(character));
            self.output.push('"');
        }
    }

    fn write_escaped_char(&mut self, character: char) {
        let code = u32::from(character);
        match character {
            '"' | '\\' | '\n' | '\r' | '\t' => self.output.extend(character.escape_default()),
            _ if !is_unprintable(character) => self.output.push(character),
            ..='\u{ffff}' => self.write_formatted(format_args!("\\u{code:04x}")),
            _ => self.write_formatted(format_args!("\\U{code:08x}")),
        }
    }

    /// YAML 1.1 accepts an exponent only after a decimal point, and only with a sign.
    fn write_number(&mut self, number: &Number) {
        let text = number.to_string();
        let Some((digits, exponent)) = text.split_once('e') else {
            return self.output.push_str(&text);
        };
        let point = if digits.contains('.') { "" } else { ".0" };
        let sign = if exponent.starts_with(['+', '-']) { "" } else { "+" };
        self.write_formatted(format_args!("{digits}{point}e{sign}{exponent}"));
    }

    fn write_formatted(&mut self, text: std::fmt::Arguments) {
        self.output.write_fmt(text).expect("writing to a String cannot fail");
    }

    fn start_line(&mut self, column: usize) {
        self.output.push('\n');
        self.write_indent(column);
    }

    fn write_indent(&mut self, column: usize) {
        self.output.extend(std::iter::repeat_n(' ', column));
    }
}

/// Whether `text` has multiple lines and a literal block scalar represents it losslessly.
fn is_block_scalar_safe(text: &str) -> bool {
    text.contains('\n')
        && !text.trim().is_empty()
        && !text
            .contains(|character| is_unprintable(character) && !matches!(character, '\n' | '\t'))
}

/// Whether `text`, which has no unprintable character, parses as the same string without quotes.
fn is_plain_scalar_safe(text: &str) -> bool {
    // Numbers of any base and timestamps contain only the listed letters.
    let is_non_numeric_letter = |character: char| {
        character.is_ascii_alphabetic() && !"abcdefotxz".contains(character.to_ascii_lowercase())
    };
    let has_safe_start = match text.as_bytes() {
        [b'/', ..] | [b'-', b'-', b'a'..=b'z', ..] => true,
        [b'a'..=b'z' | b'A'..=b'Z', ..] => {
            !KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(text))
        }
        [b'0'..=b'9', ..] => text.contains(is_non_numeric_letter),
        _ => false,
    };
    has_safe_start
        && !text.ends_with(|character: char| character == ':' || character.is_whitespace())
        && !text.as_bytes().windows(2).any(|pair| matches!(pair, b": " | b" #"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{arbitrary_value, build_seeded_config};

    fn render_value(document: Value) -> String {
        render(document.as_object().unwrap())
    }

    #[test]
    fn renders_conventional_block_style() {
        let container =
            json!({"args": ["--port=80", ["a", {}]], "cpu": "100m", "run": "a\n\n b\n"});
        let document = json!({
            "data": {"json": r#"{"it's": 1}"#, "empty": "", "none": null},
            "spec": {"containers": [container], "egress": [{}], "ports": []},
            "metadata": {"name": "web"},
            "kind": "Thing",
            "apiVersion": "v1",
        });
        let expected = r#"apiVersion: v1
kind: Thing
metadata:
  name: web
data:
  empty: ""
  json: '{"it''s": 1}'
  none: null
spec:
  containers:
  - args:
    - --port=80
    - - a
      - {}
    cpu: 100m
    run: |
      a

       b
  egress:
  - {}
  ports: []
"#;
        assert_eq!(render_value(document), expected);
    }

    #[test]
    fn quotes_strings_that_yaml_1_1_or_1_2_would_resolve() {
        let words = "on No Y ~ null 0123 0o17 0x1F 0b1 1e3 1_000 1:30 .5 .inf -.INF .NaN +1 << = \
                     2001-12-14 2001-12-14t21:59:43.10Z --- ... *a &a !a %a @a `a #a a: ?";
        for word in words.split_whitespace() {
            assert_eq!(render_value(json!({word: word})), format!("\"{word}\": \"{word}\"\n"));
        }
    }

    #[test]
    fn renders_numbers_exactly_for_both_yaml_versions() {
        let numbers = json!({"n1": [i64::MIN, u64::MAX, 1e21, 1e-7, -2.5e300, 0.1]});
        let expected = "n1:\n- -9223372036854775808\n- 18446744073709551615\n- 1.0e+21\n- 1.0e-7\n\
                        - -2.5e+300\n- 0.1\n";
        assert_eq!(render_value(numbers), expected);
    }

    #[test]
    fn long_key_round_trips() {
        let key = "k".repeat(2000);
        let document = json!({"a": [{&key: [1]}, {&key: {"b": "c\n"}}, {&key: " d\ne"}]});
        assert_eq!(
            serde_saphyr::from_str::<Value>(&render_value(document.clone())).unwrap(),
            document
        );
    }

    proptest! {
        #![proptest_config(build_seeded_config())]

        #[test]
        fn any_value_round_trips_without_unprintable_characters(value in arbitrary_value()) {
            let document = json!({"spec": value});
            let text = render_value(document.clone());
            prop_assert_eq!(serde_saphyr::from_str::<Value>(&text).unwrap(), document, "{}", text);
            prop_assert!(!text.replace(['\n', '\t'], "").contains(is_unprintable));
        }
    }
}
