//! JSON that is split into members only along one path, and otherwise left unparsed.

use std::borrow::Cow;

use serde::{
    Deserialize,
    de::{Error, IgnoredAny},
};

/// A string that is borrowed from the JSON unless it has escapes.
#[derive(Clone, Deserialize)]
pub struct BorrowedStr<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Clone)]
pub enum LazyJson<'a> {
    /// Valid JSON. A `RawValue` would scan it a second time.
    Raw(&'a str),
    Members(Vec<(Cow<'a, str>, LazyJson<'a>)>),
}

impl<'a> LazyJson<'a> {
    /// Splits the object in `text`, and those within it along `path`.
    pub fn parse(text: &'a str, path: &[&str]) -> serde_json::Result<Self> {
        let mut scanner = Scanner(text);
        let lazy = scanner.scan_object(path)?;
        if skip_whitespace(scanner.0).is_empty() {
            Ok(lazy)
        } else {
            Err(Error::custom("trailing text"))
        }
    }

    /// Returns the members of an object, or an empty list for any other value.
    pub fn into_members(self) -> Vec<(Cow<'a, str>, Self)> {
        let split = match self {
            Self::Raw(text) => Self::parse(text, &[]).ok(),
            members => Some(members),
        };
        if let Some(Self::Members(members)) = split { members } else { Vec::new() }
    }

    /// The value at the end of `path`, unless it is null.
    pub fn get_path(&self, path: &[&str]) -> Option<Self> {
        match (self, path) {
            (Self::Raw("null"), _) => None,
            (_, []) => Some(self.clone()),
            (Self::Raw(_), _) => Self::Members(self.clone().into_members()).get_path(path),
            (Self::Members(members), [key, rest @ ..]) => {
                members.iter().rfind(|member| member.0 == *key)?.1.get_path(rest)
            }
        }
    }

    /// Returns the unparsed text at `path`, or `None` if that value is missing, null or already
    /// split.
    pub fn get_raw(&self, path: &[&str]) -> Option<&'a str> {
        if let Self::Raw(text) = self.get_path(path)? { Some(text) } else { None }
    }
}

/// A cursor over the unread JSON text.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    fn scan_object(&mut self, path: &[&str]) -> serde_json::Result<LazyJson<'a>> {
        if !self.consume_if('{') {
            return self.scan_raw();
        }
        let mut members = Vec::with_capacity(16);
        while !self.consume_if('}') {
            if !members.is_empty() {
                self.expect(',')?;
            }
            let BorrowedStr(key) = self.scan_value()?;
            self.expect(':')?;
            let value = match path {
                [next, rest @ ..] if key == *next => self.scan_object(rest)?,
                _ => self.scan_raw()?,
            };
            members.push((key, value));
        }
        Ok(LazyJson::Members(members))
    }

    fn scan_raw(&mut self) -> serde_json::Result<LazyJson<'a>> {
        let start = skip_whitespace(self.0);
        self.scan_value::<IgnoredAny>()?;
        Ok(LazyJson::Raw(&start[..start.len() - self.0.len()]))
    }

    fn scan_value<T: Deserialize<'a>>(&mut self) -> serde_json::Result<T> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
        let value = values.next().ok_or_else(|| Error::custom("unexpected end of JSON"))??;
        self.0 = &self.0[values.byte_offset()..];
        Ok(value)
    }

    fn consume_if(&mut self, character: char) -> bool {
        skip_whitespace(self.0).strip_prefix(character).inspect(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, character: char) -> serde_json::Result<()> {
        if self.consume_if(character) {
            Ok(())
        } else {
            Err(Error::custom(format!("expected {character}")))
        }
    }
}

/// Skips leading JSON whitespace. `trim_ascii_start` would also skip a form feed.
fn skip_whitespace(text: &str) -> &str {
    text.trim_start_matches([' ', '\t', '\n', '\r'])
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::Value;

    use super::*;

    const TEXT: &str = r#" { "a" : {"b":[1,"}"], "c":null ,"é\n":{}, "a":{}},"d":-1.5e3}"#;

    #[test]
    fn rejects_form_feed_as_whitespace() {
        for text in [" {}", "{ }", "{} ", r#"{"a" :1}"#] {
            assert!(LazyJson::parse(text, &[]).is_ok(), "{text}");
            assert!(LazyJson::parse(&text.replace(' ', "\x0c"), &[]).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn agrees_with_serde_json(offset in 0..TEXT.len(), removed_count in 0..3usize, new in "[ ,:{}\"1]?") {
            let mut characters = TEXT.chars();
            let text = characters.by_ref().take(offset).collect::<String>() + &new + &characters.skip(removed_count).collect::<String>();
            let (lazy, expected) = (LazyJson::parse(&text, &["a", "a"]), serde_json::from_str::<Value>(&text));
            prop_assert_eq!(lazy.is_ok(), expected.is_ok(), "{}", text);
            if let (Ok(lazy), Ok(expected)) = (lazy, expected) {
                let actual = lazy.get_raw(&["a", "b"]).map_or(Ok(Value::Null), serde_json::from_str);
                prop_assert_eq!(&actual?, &expected["a"]["b"]);
            }
        }
    }
}
