//! Strict parsing of label selectors, so that a misspelt field cannot select everything.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::Selector;
use serde::{Deserialize, Deserializer};

use crate::InvalidField;

/// Validates and converts the label selector at `field`. An absent selector matches everything.
pub fn parse_selector(
    field: &str,
    selector: Option<&LabelSelector>,
) -> Result<Selector, InvalidField> {
    Selector::try_from(selector.cloned().unwrap_or_default())
        .map_err(|error| InvalidField::new(field, error.to_string()))
}

/// A `deserialize_with` function that rejects unknown fields, which [`LabelSelector`] itself
/// ignores.
pub(crate) fn deserialize_strict<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<LabelSelector>, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct StrictSelector {
        match_labels: Option<BTreeMap<String, String>>,
        match_expressions: Option<Vec<LabelSelectorRequirement>>,
    }
    let selector = Option::<StrictSelector>::deserialize(deserializer)?;
    Ok(selector.map(|StrictSelector { match_labels, match_expressions }| LabelSelector {
        match_labels,
        match_expressions,
    }))
}
