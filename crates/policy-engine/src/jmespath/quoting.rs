//! Tracks JMESPath's three kinds of quotes while an expression is scanned.

/// The quoting state at one position in an expression.
#[derive(Clone, Copy, Default)]
pub struct Quoting {
    /// The `'`, `"` or backtick that is open.
    quote: Option<char>,
    /// Within a string of the JSON between backticks.
    in_json_string: bool,
    escaped: bool,
}

impl Quoting {
    /// Consumes `character`, and returns whether it is outside all quotes.
    pub fn advance(&mut self, character: char) -> bool {
        match (self.quote, character) {
            _ if self.escaped => self.escaped = false,
            (None, '\'' | '"' | '`') => self.quote = Some(character),
            (None, _) => return true,
            (Some(_), '\\') => self.escaped = true,
            (Some(quote), _) if quote == character => *self = Self::default(),
            (Some('`'), '"') => self.in_json_string = !self.in_json_string,
            (Some(_), _) => {}
        }
        false
    }

    pub fn is_outside(self) -> bool {
        self.quote.is_none()
    }

    /// Between backticks, where a JSON value can start.
    pub fn is_in_json(self) -> bool {
        self.quote == Some('`') && !self.in_json_string
    }
}
