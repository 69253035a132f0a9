//! Requirements on labels or annotations.

use std::collections::BTreeMap;

use palisade_api::gate::{LabelSelector, SelectorOperator};

use crate::{
    field::{InField, Result, compile_each, ensure},
    pattern::Pattern,
};

/// Requirements that must all be met. The default matches every object.
#[derive(Default)]
pub struct Selector(Vec<Requirement>);

struct Requirement {
    key: Pattern,
    /// The accepted values. An empty list accepts any value.
    values: Vec<Pattern>,
    is_negated: bool,
}

impl Selector {
    pub fn compile(selector: &Option<LabelSelector>) -> Result<Self> {
        use SelectorOperator::{DoesNotExist, In, NotIn};
        let Some(selector) = selector else { return Ok(Self::default()) };
        let mut compiled = Self::from_pairs(&selector.match_labels).in_field("matchLabels")?;
        compiled.0.extend(compile_each(&selector.match_expressions, "matchExpressions", |raw| {
            let is_valid = matches!(raw.operator, In | NotIn) != raw.values.is_empty();
            let message = "In and NotIn need values, and the others take none";
            ensure(is_valid, message).in_field("values")?;
            Ok(Requirement {
                key: Pattern::Exact(raw.key.clone()),
                values: raw.values.iter().cloned().map(Pattern::Exact).collect(),
                is_negated: matches!(raw.operator, NotIn | DoesNotExist),
            })
        })?);
        Ok(compiled)
    }

    pub fn from_pairs(pairs: &BTreeMap<String, String>) -> Result<Self> {
        let requirements = pairs.iter().map(|(key, value)| {
            let (key, values) = (Pattern::new(key)?, vec![Pattern::new(value)?]);
            Ok(Requirement { key, values, is_negated: false })
        });
        requirements.collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_key_other_than(&self, key: &str) -> bool {
        self.0.iter().any(|requirement| requirement.key.as_exact() != Some(key))
    }

    /// `labels` is called only if there is a requirement.
    pub fn matches<'a, I: Iterator<Item = (&'a str, &'a str)>>(
        &self,
        labels: impl Fn() -> I,
    ) -> bool {
        self.0.iter().all(|Requirement { key, values, is_negated }| {
            let matches_value =
                |value| values.is_empty() || values.iter().any(|pattern| pattern.matches(value));
            labels().any(|(name, value)| key.matches(name) && matches_value(value)) != *is_negated
        })
    }

    /// Yields lists of labels, each converted by `convert`. A matching object has at least one
    /// label from each list that is not empty.
    pub fn iter_required_labels<T>(
        &self,
        convert: fn(String, String) -> T,
    ) -> impl Iterator<Item = Vec<T>> {
        let required = self.0.iter().filter(|requirement| !requirement.is_negated);
        required.filter_map(move |Requirement { key, values, .. }| {
            let key = key.as_exact()?;
            values.iter().map(|value| Some(convert(key.into(), value.as_exact()?.into()))).collect()
        })
    }
}
