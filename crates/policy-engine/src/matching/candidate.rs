//! The labels and annotations of the object that filters are matched against.

use std::{borrow::Cow, cell::OnceCell, collections::BTreeMap};

use crate::request::{BorrowedStr, LazyJson, Review};

type Pairs<'a> = Vec<(Cow<'a, str>, Cow<'a, str>)>;

/// One object of a request: the new one, the old one, or the pod of a workload's template.
pub struct Candidate<'a> {
    pub review: &'a Review<'a>,
    request: &'a LazyJson<'a>,
    /// The member of `request` that holds the object.
    object: &'static str,
    pub is_template: bool,
    namespace_labels: &'a BTreeMap<String, String>,
    labels: OnceCell<Pairs<'a>>,
    annotations: OnceCell<Pairs<'a>>,
}

impl<'a> Candidate<'a> {
    pub fn new(
        review: &'a Review<'a>,
        object: &'static str,
        namespace_labels: &'a BTreeMap<String, String>,
    ) -> Self {
        let (labels, annotations) = Default::default();
        let request = &review.request;
        Self { review, request, object, is_template: false, namespace_labels, labels, annotations }
    }

    /// Returns the candidate for a workload's pod template. `request` has been rewritten to contain
    /// the pod.
    pub fn with_pod_template(&self, request: &'a LazyJson<'a>) -> Self {
        let workload = Self::new(self.review, "object", self.namespace_labels);
        Self { request, is_template: true, ..workload }
    }

    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let labels = self.labels.get_or_init(|| self.parse_metadata_map("labels"));
        labels.iter().map(|(key, value)| (&**key, &**value))
    }

    pub fn annotations(&self) -> impl Iterator<Item = (&str, &str)> {
        let annotations = self.annotations.get_or_init(|| self.parse_metadata_map("annotations"));
        annotations.iter().map(|(key, value)| (&**key, &**value))
    }

    /// A Namespace is selected by its own labels.
    pub fn namespace_labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_namespace = self.review.kind.is_namespace();
        let object_labels = is_namespace.then(|| self.labels()).into_iter().flatten();
        let parent_labels = (!is_namespace).then_some(self.namespace_labels).into_iter().flatten();
        object_labels.chain(parent_labels.map(|(key, value)| (&**key, &**value)))
    }

    fn parse_metadata_map(&self, field: &str) -> Pairs<'a> {
        let members =
            self.request.get_path(&[self.object, "metadata", field]).map(LazyJson::into_members);
        let pairs = members.into_iter().flatten().filter_map(|(key, value)| {
            Some((key, serde_json::from_str::<BorrowedStr>(value.get_raw(&[])?).ok()?.0))
        });
        pairs.collect()
    }
}
