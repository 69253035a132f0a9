//! One item of `any` or `all`.

use palisade_api::gate::{Operation, Resources, Subject, SubjectKind};

use super::{Candidate, IndexKey, Kind, selector::Selector};
use crate::{
    field::{InField, Result, compile_each, ensure, reject},
    pattern::Pattern,
};

pub struct Filter {
    pub kinds: Vec<Kind>,
    pub operations: Vec<Operation>,
    pub names: Vec<Pattern>,
    namespaces: Vec<Pattern>,
    annotations: Selector,
    labels: Selector,
    pub namespace_labels: Selector,
    users: Vec<Pattern>,
    groups: Vec<Pattern>,
}

impl Filter {
    pub fn compile(resources: Option<&Resources>, subjects: &[Subject]) -> Result<Self> {
        let empty = Resources::default();
        let resources = resources.unwrap_or(&empty);
        let message = "the filter is empty; set resources or subjects";
        ensure(*resources != empty || !subjects.is_empty(), message)?;
        let (mut users, mut groups) = (Vec::new(), Vec::new());
        for (subject, pattern) in
            subjects.iter().zip(compile_each(subjects, "subjects", compile_subject)?)
        {
            let patterns =
                if subject.kind == SubjectKind::Group { &mut groups } else { &mut users };
            patterns.push(pattern);
        }
        let compile_pattern = |text: &String| Ok(Pattern::new(text)?);
        let Resources { kinds, operations, names, namespaces, annotations, .. } = resources;
        Ok(Self {
            kinds: compile_each(kinds, "resources.kinds", |kind| Ok(Kind::parse(kind)?))?,
            operations: operations.clone(),
            names: compile_each(names, "resources.names", compile_pattern)?,
            namespaces: compile_each(namespaces, "resources.namespaces", compile_pattern)?,
            annotations: Selector::from_pairs(annotations).in_field("resources.annotations")?,
            labels: Selector::compile(&resources.selector).in_field("resources.selector")?,
            namespace_labels: Selector::compile(&resources.namespace_selector)
                .in_field("resources.namespaceSelector")?,
            users,
            groups,
        })
    }

    pub fn matches(&self, candidate: &Candidate) -> bool {
        self.matches_request(candidate)
            && self.namespace_labels.matches(|| candidate.namespace_labels())
    }

    /// Tests every field except `namespaceSelector`.
    pub fn matches_request(&self, candidate: &Candidate) -> bool {
        let review = candidate.review;
        let matches_any =
            |patterns: &[Pattern], text| patterns.iter().any(|pattern| pattern.matches(text));
        let is_kind = |kind: &Kind| kind.matches(review) || candidate.is_template && kind.is_pod();
        let is_subject = || {
            matches_any(&self.users, &review.user_info.username)
                || review.user_info.groups().any(|group| matches_any(&self.groups, group))
        };
        (self.operations.is_empty() || self.operations.contains(&review.operation))
            && (self.namespaces.is_empty() || matches_any(&self.namespaces, &review.namespace))
            && (self.names.is_empty() || matches_any(&self.names, &review.name))
            && (self.kinds.is_empty() || self.kinds.iter().any(is_kind))
            && (self.users.is_empty() && self.groups.is_empty() || is_subject())
            && self.labels.matches(|| candidate.labels())
            && self.annotations.matches(|| candidate.annotations())
    }

    /// Returns lists of index keys. A matching request has at least one key from each list.
    pub fn get_index_keys(&self) -> Vec<Vec<IndexKey<String>>> {
        let namespaces = self.namespaces.iter().map(Pattern::get_literal_prefix);
        let names = self.names.iter().map(Pattern::get_literal_prefix);
        let mut lists: Vec<Vec<_>> = vec![
            namespaces.map(IndexKey::Namespace).collect(),
            names.map(IndexKey::Name).collect(),
        ];
        lists.extend(self.namespace_labels.iter_required_labels(IndexKey::NamespaceLabel));
        lists.extend(self.labels.iter_required_labels(IndexKey::Label));
        lists.retain(|list| !list.is_empty());
        lists
    }
}

fn compile_subject(Subject { kind, name, namespace, .. }: &Subject) -> Result<Pattern> {
    match (kind, namespace) {
        (SubjectKind::ServiceAccount, Some(namespace)) => {
            Ok(Pattern::new(&format!("system:serviceaccount:{namespace}:{name}"))?)
        }
        (SubjectKind::User | SubjectKind::Group, None) => Ok(Pattern::new(name)?),
        _ => reject("a ServiceAccount needs a namespace, and a User or a Group takes none"),
    }
}
