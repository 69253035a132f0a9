//! An inclusive range such as `1-1023` or `100Mi-1Gi`.

use jmespath::Variable;

use super::{
    amount::{Amount, Notation},
    compare,
};

pub struct Range {
    bounds: [Variable; 2],
    /// Whether a bound can only be a duration. The other bound is then one too, as in `30m-2h`.
    is_duration: bool,
}

impl Range {
    pub fn parse(text: &str) -> Option<Self> {
        let (index, _) = text.char_indices().skip(1).find(|(_, character)| *character == '-')?;
        let bounds = [&text[..index], &text[index + 1..]];
        let is_duration = bounds
            .iter()
            .filter_map(|bound| Amount::parse_text(bound))
            .any(|amount| amount.notation == Notation::Duration);
        let bounds = bounds.map(|bound| Variable::String(bound.into()));
        compare::compare_order(&bounds[0], &bounds[1]).map(|_| Self { bounds, is_duration })
    }

    /// `None` if `key` cannot be compared with the bounds.
    pub fn contains(&self, key: &Variable) -> Option<bool> {
        let compare =
            if self.is_duration { compare::compare_durations } else { compare::compare_order };
        let [low, high] = &self.bounds;
        Some(compare(key, low)?.is_ge() & compare(key, high)?.is_le())
    }
}
