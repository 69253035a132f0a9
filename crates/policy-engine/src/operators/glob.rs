//! Decides whether some text matches both of two patterns, within a limited number of steps.

/// The steps that one evaluation of a rule may spend on the request's wildcards.
const MAX_STEP_COUNT: usize = 1 << 24;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Token {
    Literal(char),
    AnyCharacter,
    AnyText,
}

/// Text in which `*` and `?` can be wildcards.
#[derive(Default)]
pub struct Glob(Vec<Token>);

/// The number of steps that remain.
pub struct StepBudget(usize);

#[derive(Debug, PartialEq, Eq)]
pub struct BudgetExceeded;

pub type Result<T> = std::result::Result<T, BudgetExceeded>;

impl Default for StepBudget {
    fn default() -> Self {
        Self(MAX_STEP_COUNT)
    }
}

impl StepBudget {
    pub fn consume(&mut self, step_count: usize) -> Result<()> {
        let remaining = self.0.checked_sub(step_count);
        self.0 = remaining.unwrap_or(0);
        remaining.map(drop).ok_or(BudgetExceeded)
    }
}

impl Token {
    fn overlaps(self, other: Self) -> bool {
        self == other || self == Self::AnyCharacter || other == Self::AnyCharacter
    }
}

impl Glob {
    /// Appends `text`. Its `*` and `?` are wildcards if `is_pattern`, and otherwise literal.
    pub fn push_str(&mut self, text: &str, is_pattern: bool) {
        self.0.extend(text.chars().map(|character| match character {
            '*' if is_pattern => Token::AnyText,
            '?' if is_pattern => Token::AnyCharacter,
            literal => Token::Literal(literal),
        }));
    }

    pub fn overlaps(&self, other: &Self, budget: &mut StepBudget) -> Result<bool> {
        let (left, right) = (&self.0, &other.0);
        budget.consume(1 + left.len() + right.len())?;
        match (left.contains(&Token::AnyText), right.contains(&Token::AnyText)) {
            // Each pattern's `*` absorbs the middle of the other, so only the ends can conflict.
            (true, true) => Ok(have_common_prefix(left.iter(), right.iter())
                && have_common_prefix(left.iter().rev(), right.iter().rev())),
            (true, false) => match_fixed_length(left, right, budget),
            (false, _) => match_fixed_length(right, left, budget),
        }
    }
}

/// Whether the tokens overlap pairwise, up to the first `*` on either side.
fn have_common_prefix<'a>(
    left: impl Iterator<Item = &'a Token>,
    right: impl Iterator<Item = &'a Token>,
) -> bool {
    left.zip(right)
        .take_while(|(left, right)| **left != Token::AnyText && **right != Token::AnyText)
        .all(|(left, right)| left.overlaps(*right))
}

/// Matches `text`, which has no `*`, against `pattern`. The search backtracks to the latest `*` only.
fn match_fixed_length(pattern: &[Token], text: &[Token], budget: &mut StepBudget) -> Result<bool> {
    let (mut pattern_index, mut text_index) = (0, 0);
    let mut backtrack_indexes = None;
    while let Some(&text_token) = text.get(text_index) {
        budget.consume(1)?;
        (pattern_index, text_index) = match (pattern.get(pattern_index), backtrack_indexes) {
            (Some(Token::AnyText), _) => *backtrack_indexes.insert((pattern_index + 1, text_index)),
            (Some(token), _) if token.overlaps(text_token) => (pattern_index + 1, text_index + 1),
            (_, Some((after_star, start))) => *backtrack_indexes.insert((after_star, start + 1)),
            (_, None) => return Ok(false),
        };
    }
    Ok(pattern[pattern_index..].iter().all(|token| *token == Token::AnyText))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use wildmatch::WildMatch;

    use super::*;

    fn parse_glob(text: &str) -> Glob {
        let mut glob = Glob::default();
        glob.push_str(text, true);
        glob
    }

    /// Every text of `a` and `b` with at most `max_len` characters.
    fn generate_texts(max_len: usize) -> impl Iterator<Item = String> {
        (1..2u32 << max_len)
            .map(|bits| format!("{bits:b}")[1..].replace('0', "a").replace('1', "b"))
    }

    #[test]
    fn backtracking_stops_when_the_budget_is_spent() {
        let pattern = parse_glob(&format!("*{}b", "a".repeat(100)));
        let text = parse_glob(&"a".repeat(1000));
        assert_eq!(pattern.overlaps(&text, &mut StepBudget::default()), Ok(false));
        assert_eq!(pattern.overlaps(&text, &mut StepBudget(10_000)), Err(BudgetExceeded));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn overlap_agrees_with_exhaustive_search(left in "[ab*?]{0,5}", right in "[ab*?]{0,5}") {
            let patterns = [WildMatch::new(&left), WildMatch::new(&right)];
            let expected = generate_texts(left.len() + right.len())
                .any(|text| patterns.iter().all(|pattern| pattern.matches(&text)));
            let actual = parse_glob(&left).overlaps(&parse_glob(&right), &mut StepBudget::default());
            prop_assert_eq!(actual, Ok(expected));
        }
    }
}
