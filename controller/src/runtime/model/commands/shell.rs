//! Splits a shell script into its simple commands, without expanding anything.

use std::{iter::Peekable, mem::take, str::Chars};

/// The nesting of subshells and substitutions at which the rest of a script is ignored.
const MAX_NESTING_DEPTH: usize = 16;

/// Returns the unquoted words of each simple command in `script`, including the commands in
/// substitutions and excluding redirections. A word that has an expansion contains `$`.
pub fn split_simple_commands(script: &str) -> Vec<Vec<String>> {
    let mut lexer = Lexer { input: script.chars().peekable(), commands: Vec::new(), depth: 0 };
    lexer.read_command_list(None);
    lexer.commands
}

struct Lexer<'a> {
    input: Peekable<Chars<'a>>,
    commands: Vec<Vec<String>>,
    depth: usize,
}

/// The simple command that is being read.
#[derive(Default)]
struct PartialCommand {
    words: Vec<String>,
    /// `None` between two words.
    word: Option<String>,
    /// The operator of the redirection whose target is the next word.
    redirection: Option<String>,
    /// The delimiters of the here-documents that start on the next line.
    heredoc_delimiters: Vec<String>,
}

impl PartialCommand {
    fn end_word(&mut self) {
        let Some(word) = self.word.take() else { return };
        match self.redirection.take().as_deref() {
            None => self.words.push(word),
            Some("<<" | "<<-") => self.heredoc_delimiters.push(word),
            Some(_) => {}
        }
    }
}

impl Lexer<'_> {
    /// Reads commands up to and including `terminator`, or to the end of the input.
    fn read_command_list(&mut self, terminator: Option<char>) {
        if self.depth == MAX_NESTING_DEPTH {
            self.input = "".chars().peekable();
            return;
        }
        self.depth += 1;
        let mut command = PartialCommand::default();
        while let Some(character) = self.input.next().filter(|next| Some(*next) != terminator) {
            match character {
                ' ' | '\t' => command.end_word(),
                ';' | '&' | '|' => self.end_command(&mut command),
                '\n' => {
                    self.end_command(&mut command);
                    take(&mut command.heredoc_delimiters)
                        .iter()
                        .for_each(|delimiter| self.skip_heredoc(delimiter));
                }
                '#' if command.word.is_none() => {
                    while self.input.next_if(|next| *next != '\n').is_some() {}
                }
                '(' if self.input.peek() == Some(&'(') => self.skip_parentheses(),
                // The words before the parenthesis name a function or an array.
                '(' if command.word.is_some() || self.input.peek() == Some(&')') => {
                    self.skip_parentheses();
                    command = PartialCommand::default();
                }
                '(' => {
                    self.end_command(&mut command);
                    self.read_command_list(Some(')'));
                }
                // The words before an unmatched parenthesis are a pattern of `case`.
                ')' => command = PartialCommand::default(),
                '<' | '>' if self.input.next_if_eq(&'(').is_some() => {
                    self.read_command_list(Some(')'));
                    command.word.get_or_insert_default().push('$');
                }
                '<' | '>' => self.read_redirection(character, &mut command),
                '\\' if self.input.next_if_eq(&'\n').is_some() => {}
                _ => self.read_word_part(character, command.word.get_or_insert_default()),
            }
        }
        self.end_command(&mut command);
        self.depth -= 1;
    }

    fn end_command(&mut self, command: &mut PartialCommand) {
        command.end_word();
        command.redirection = None;
        if !command.words.is_empty() {
            self.commands.push(take(&mut command.words));
        }
    }

    fn read_redirection(&mut self, first: char, command: &mut PartialCommand) {
        let is_descriptor = |word: &mut String| word.bytes().all(|byte| byte.is_ascii_digit());
        command.word.take_if(is_descriptor);
        command.end_word();
        let mut operator = String::from(first);
        operator.extend(std::iter::from_fn(|| self.input.next_if(|next| "<>&|".contains(*next))));
        if operator == "<<" {
            operator.extend(self.input.next_if_eq(&'-'));
        }
        command.redirection = Some(operator);
    }

    /// Appends the character, quoted string or expansion that starts with `first` to `word`.
    fn read_word_part(&mut self, first: char, word: &mut String) {
        match first {
            '\'' => word.extend(self.input.by_ref().take_while(|next| *next != '\'')),
            '\\' => word.extend(self.input.next()),
            '"' => {
                while let Some(character) = self.input.next().filter(|next| *next != '"') {
                    match character {
                        '\\' => word.push(
                            self.input.next_if(|next| "$`\"\\".contains(*next)).unwrap_or('\\'),
                        ),
                        _ => self.read_character(character, word),
                    }
                }
            }
            _ => self.read_character(first, word),
        }
    }

    /// Appends `character` to `word`, or `$` if it starts a substitution.
    fn read_character(&mut self, character: char, word: &mut String) {
        match character {
            '`' => self.read_command_list(Some('`')),
            '$' if self.input.next_if_eq(&'(').is_some() => match self.input.peek() {
                Some('(') => self.skip_parentheses(),
                _ => self.read_command_list(Some(')')),
            },
            _ => return word.push(character),
        }
        word.push('$');
    }

    /// Skips to the parenthesis that closes the one that was just read.
    fn skip_parentheses(&mut self) {
        let mut open_count = 1;
        while open_count > 0 {
            match self.input.next() {
                Some('(') => open_count += 1,
                Some(')') => open_count -= 1,
                Some(_) => {}
                None => return,
            }
        }
    }

    fn skip_heredoc(&mut self, delimiter: &str) {
        while self.input.peek().is_some() {
            let line: String = self.input.by_ref().take_while(|next| *next != '\n').collect();
            if line.trim_start_matches('\t') == delimiter {
                return;
            }
        }
    }
}
