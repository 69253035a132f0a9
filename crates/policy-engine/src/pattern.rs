//! Text with the wildcards `*` and `?`.

use wildmatch::WildMatchPattern;

/// Two Unicode noncharacters encode the wildcards, so that a `*` in inserted data stays literal.
const ANY_TEXT: char = '\u{10fffe}';
const ANY_CHARACTER: char = '\u{10ffff}';

/// The maximum pattern length. Matching time is up to the pattern length times the text length.
const MAX_BYTES: usize = 1024;

/// A [`Pattern`] with wildcards exceeds the length limit.
#[derive(Debug, thiserror::Error)]
#[error("a pattern with wildcards is over {MAX_BYTES} bytes")]
pub struct PatternTooLongError;

/// A glob pattern in which `*` matches any text and `?` matches one character.
pub enum Pattern {
    /// Text without wildcards.
    Exact(String),
    /// Text with at least one wildcard.
    Wildcard(WildMatchPattern<ANY_TEXT, ANY_CHARACTER>),
}

impl Pattern {
    /// Compiles `text`. Fails if `text` has a wildcard and is longer than 1024 bytes.
    pub fn new(text: &str) -> Result<Self, PatternTooLongError> {
        Self::from_segments(&[(text, true)])
    }

    /// Concatenates `segments`. A segment's `*` and `?` are wildcards only if its flag is true.
    pub fn from_segments(
        segments: &[(impl AsRef<str>, bool)],
    ) -> Result<Self, PatternTooLongError> {
        let segments =
            || segments.iter().map(|(text, has_wildcards)| (text.as_ref(), *has_wildcards));
        if !segments().any(|(text, has_wildcards)| has_wildcards && text.contains(['*', '?'])) {
            return Ok(Self::Exact(segments().map(|(text, _)| text).collect()));
        }
        if segments().map(|(text, _)| text.len()).sum::<usize>() > MAX_BYTES {
            return Err(PatternTooLongError);
        }
        let characters = segments().flat_map(|(text, has_wildcards)| {
            text.chars().map(move |character| match character {
                '*' if has_wildcards => ANY_TEXT,
                '?' if has_wildcards => ANY_CHARACTER,
                ANY_TEXT | ANY_CHARACTER => char::REPLACEMENT_CHARACTER,
                other => other,
            })
        });
        Ok(Self::Wildcard(WildMatchPattern::new(&characters.collect::<String>())))
    }

    /// Whether the pattern matches all of `text`.
    pub fn matches(&self, text: &str) -> bool {
        match self {
            Self::Exact(exact) => exact == text,
            Self::Wildcard(pattern) => pattern.matches(text),
        }
    }

    /// Whether the pattern has the wildcard `?`.
    pub(crate) fn has_any_character(&self) -> bool {
        matches!(self, Self::Wildcard(pattern) if pattern.pattern_chars().contains(&ANY_CHARACTER))
    }

    /// Returns the pattern's text if it has no wildcard.
    pub fn as_exact(&self) -> Option<&str> {
        if let Self::Exact(exact) = self { Some(exact) } else { None }
    }

    /// Returns the literal text before the first wildcard.
    pub fn get_literal_prefix(&self) -> String {
        match self {
            Self::Exact(exact) => exact.clone(),
            Self::Wildcard(pattern) => {
                let is_literal = |character: &&char| ![ANY_TEXT, ANY_CHARACTER].contains(character);
                pattern.pattern_chars().iter().take_while(is_literal).collect()
            }
        }
    }
}
