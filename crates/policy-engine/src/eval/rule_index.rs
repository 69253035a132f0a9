//! An inverted index from the attributes of a request to the rules that can match it.

use std::{
    collections::{BTreeSet, HashMap},
    hash::BuildHasher,
};

use foldhash::quality::RandomState;
use palisade_api::gate::Operation;

use crate::matching::{Candidate, IndexKey, Kind, Matcher};

/// The kind under which rules for any kind are indexed.
const ANY_KIND: &str = "*";
/// The kind under which rules for subresources are indexed. A subresource request has its own kind,
/// such as Scale.
const SUBRESOURCE: &str = "/";

/// Indexes each rule by its kinds, its operations and its most selective list of keys.
#[derive(Default)]
pub struct RuleIndex {
    /// Rule IDs by key hash. A collision only adds a candidate rule, which then fails to match.
    rules: HashMap<u64, Vec<usize>, RandomState>,
    hasher: RandomState,
    name_lengths: BTreeSet<usize>,
    namespace_lengths: BTreeSet<usize>,
    has_labels: bool,
    has_namespace_labels: bool,
}

impl RuleIndex {
    pub fn new(matchers: &[&Matcher]) -> Self {
        let mut counts = HashMap::<_, usize>::default();
        let clauses = matchers.iter().flat_map(|matcher| &matcher.clauses);
        for index_key in clauses.flat_map(|clause| clause.get_index_keys()).flatten() {
            *counts.entry(index_key).or_default() += 1;
        }
        let mut index = Self::default();
        for (rule_id, matcher) in matchers.iter().enumerate() {
            for clause in &matcher.clauses {
                let lists = clause.get_index_keys().into_iter();
                let most_selective =
                    lists.min_by_key(|list| list.iter().map(|key| counts.get(key)).max());
                let index_keys = most_selective.unwrap_or_else(|| vec![IndexKey::Always]);
                let mut buckets = BTreeSet::new();
                let requests = matcher.get_request_kinds(clause);
                for (Kind { kind, subresource, .. }, operation) in &requests {
                    let kind = kind.as_deref().unwrap_or(ANY_KIND);
                    buckets.insert((
                        if subresource.is_some() { SUBRESOURCE } else { kind },
                        *operation,
                    ));
                    // `Pod/*` also matches the Pod itself.
                    if subresource.as_deref() == Some("*") {
                        buckets.insert((ANY_KIND, *operation));
                    }
                }
                for bucket in buckets {
                    index_keys.iter().for_each(|key| index.insert(rule_id, bucket, key));
                }
            }
        }
        index
    }

    fn insert(&mut self, rule_id: usize, bucket: (&str, Operation), index_key: &IndexKey<String>) {
        match index_key {
            IndexKey::Always => {}
            IndexKey::Name(prefix) => drop(self.name_lengths.insert(prefix.len())),
            IndexKey::Namespace(prefix) => drop(self.namespace_lengths.insert(prefix.len())),
            IndexKey::Label(..) => self.has_labels = true,
            IndexKey::NamespaceLabel(..) => self.has_namespace_labels = true,
        }
        self.rules.entry(self.hasher.hash_one((bucket, index_key))).or_default().push(rule_id);
    }

    /// Returns the IDs of the rules that can match, in ascending order.
    pub fn find<'a>(&self, candidates: impl Iterator<Item = &'a Candidate<'a>>) -> Vec<usize> {
        let mut rule_ids = Vec::new();
        for candidate in candidates {
            let review = candidate.review;
            let kinds = [&*review.kind.kind, ANY_KIND, SUBRESOURCE];
            let kinds = &kinds[..if review.subresource.is_empty() { 2 } else { 3 }];
            self.for_each_key(candidate, |index_key| {
                for kind in kinds {
                    let hash = self.hasher.hash_one(((kind, review.operation), &index_key));
                    rule_ids.extend(self.rules.get(&hash).map_or(&[][..], Vec::as_slice));
                }
            });
        }
        rule_ids.sort_unstable();
        rule_ids.dedup();
        rule_ids
    }

    fn for_each_key(&self, candidate: &Candidate, mut visit: impl FnMut(IndexKey<&str>)) {
        let review = candidate.review;
        visit(IndexKey::Always);
        iter_prefixes(&review.name, &self.name_lengths)
            .for_each(|prefix| visit(IndexKey::Name(prefix)));
        iter_prefixes(&review.namespace, &self.namespace_lengths)
            .for_each(|prefix| visit(IndexKey::Namespace(prefix)));
        if self.has_labels {
            candidate.labels().for_each(|(key, value)| visit(IndexKey::Label(key, value)));
        }
        if self.has_namespace_labels {
            let labels = candidate.namespace_labels();
            labels.for_each(|(key, value)| visit(IndexKey::NamespaceLabel(key, value)));
        }
    }
}

fn iter_prefixes<'a>(text: &'a str, lengths: &BTreeSet<usize>) -> impl Iterator<Item = &'a str> {
    lengths.range(..=text.len()).filter_map(|length| text.get(..*length))
}
