//! Selects the requests that a rule applies to, by its `match` and `exclude`.

mod candidate;
mod filter;
mod kind;
mod selector;

use palisade_api::gate::{Match, Operation, ResourceFilter, Rule};

pub use self::{candidate::Candidate, kind::Kind};
use self::{filter::Filter, kind::EPHEMERAL_CONTAINERS};
use crate::{
    field::{InField, Result, compile_each, ensure, reject},
    request::Workload,
};

/// The label that the API server sets to the name of each namespace.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// An attribute of a request, by which candidate rules are looked up.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum IndexKey<T> {
    /// The key that every request has.
    Always,
    /// A prefix of the object's name.
    Name(T),
    /// A prefix of the namespace.
    Namespace(T),
    Label(T, T),
    NamespaceLabel(T, T),
}

pub struct Matcher {
    /// At least one clause must match.
    pub clauses: Vec<Clause>,
    /// The request is excluded if all filters of any one list match.
    exclusions: Vec<Vec<Filter>>,
    /// The workloads whose pod templates the rule evaluates as pods.
    pub workloads: Vec<Workload>,
}

/// Filters that must all match.
pub struct Clause {
    filters: Vec<Filter>,
    operations: Vec<Operation>,
}

impl Matcher {
    /// `operations` is the default for a clause that lists none.
    pub fn compile(rule: &Rule, operations: &[Operation], workloads: &[Workload]) -> Result<Self> {
        let exclusions = rule.exclude.as_ref().map(compile_alternatives).transpose();
        let exclusions = exclusions.in_field("exclude")?.unwrap_or_default();
        let clauses = compile_alternatives(&rule.matches).in_field("match")?.into_iter();
        let clauses: Vec<_> = clauses.map(|filters| Clause::new(filters, operations)).collect();
        let has_kinds =
            !clauses.is_empty() && clauses.iter().all(|clause| !clause.kinds().is_empty());
        ensure(has_kinds, "resources.kinds must list at least one kind").in_field("match")?;
        let mut matcher = Self { clauses, exclusions, workloads: Vec::new() };
        let kinds = || matcher.clauses.iter().flat_map(Clause::kinds);
        // The names of a workload's pods are not known yet.
        if kinds().any(Kind::is_pod) && matcher.iter_filters().all(|filter| filter.names.is_empty())
        {
            let unlisted =
                workloads.iter().filter(|workload| !kinds().any(|kind| kind.covers(**workload)));
            matcher.workloads = unlisted.copied().collect();
        }
        Ok(matcher)
    }

    pub fn matches(&self, candidate: &Candidate) -> bool {
        let matches_all =
            |filters: &[Filter]| filters.iter().all(|filter| filter.matches(candidate));
        let operation = candidate.review.operation;
        self.clauses
            .iter()
            .any(|clause| clause.operations.contains(&operation) && matches_all(&clause.filters))
            && !self.exclusions.iter().any(|filters| matches_all(filters))
    }

    /// Whether a label of the namespace, other than its name, can determine if `candidate` matches.
    pub fn depends_on_namespace_labels(&self, candidate: &Candidate) -> bool {
        let can_match =
            |filters: &[Filter]| filters.iter().all(|filter| filter.matches_request(candidate));
        let operation = candidate.review.operation;
        let clauses = self.clauses.iter().filter(|clause| clause.operations.contains(&operation));
        let included: Vec<_> =
            clauses.map(|clause| &clause.filters).filter(|filters| can_match(filters)).collect();
        let excluded = self.exclusions.iter().filter(|filters| can_match(filters));
        let mut filters = included.iter().copied().chain(excluded).flatten();
        !included.is_empty()
            && filters
                .any(|filter| filter.namespace_labels.has_key_other_than(NAMESPACE_NAME_LABEL))
    }

    pub fn reads_namespace_labels(&self) -> bool {
        self.iter_filters().any(|filter| !filter.namespace_labels.is_empty())
    }

    /// Returns the kinds and operations that `clause` can match.
    pub fn get_request_kinds(&self, clause: &Clause) -> Vec<(Kind, Operation)> {
        let mut requests = Vec::new();
        let with_operations =
            |kind| clause.operations.iter().map(move |operation| (kind, *operation));
        for (kind, operation) in clause.kinds().iter().flat_map(with_operations) {
            if operation == Operation::Connect && kind.subresource.is_none() {
                continue;
            }
            requests.push((kind.clone(), operation));
            if kind.is_pod() && operation == Operation::Update {
                let subresource = Some(EPHEMERAL_CONTAINERS.to_owned());
                requests.push((Kind { subresource, ..kind.clone() }, operation));
            }
            if kind.is_pod() && matches!(operation, Operation::Create | Operation::Update) {
                let kinds = self.workloads.iter().copied().map(Kind::from_workload);
                requests.extend(kinds.map(|kind| (kind, operation)));
            }
        }
        requests
    }

    fn iter_filters(&self) -> impl Iterator<Item = &Filter> {
        self.clauses.iter().map(|clause| &clause.filters).chain(&self.exclusions).flatten()
    }
}

impl Clause {
    fn new(filters: Vec<Filter>, default: &[Operation]) -> Self {
        let listing = filters.iter().find(|filter| !filter.operations.is_empty());
        Self { operations: listing.map_or(default, |filter| &filter.operations).to_vec(), filters }
    }

    fn kinds(&self) -> &[Kind] {
        let lists =
            self.filters.iter().map(|filter| &filter.kinds[..]).filter(|kinds| !kinds.is_empty());
        lists.min_by_key(|kinds| kinds.iter().any(|kind| kind.kind.is_none())).unwrap_or_default()
    }

    /// Returns lists of index keys. A matching request has at least one key from each list.
    pub fn get_index_keys(&self) -> Vec<Vec<IndexKey<String>>> {
        self.filters.iter().flat_map(Filter::get_index_keys).collect()
    }
}

/// Compiles `raw` into disjunctive form: all filters of at least one list must match.
fn compile_alternatives(raw: &Match) -> Result<Vec<Vec<Filter>>> {
    let Match { any, all, resources, subjects } = raw;
    let resources = resources.as_ref().filter(|resources| **resources != Default::default());
    let compile = |raw: &ResourceFilter| Filter::compile(raw.resources.as_ref(), &raw.subjects);
    match (any.is_empty(), all.is_empty(), resources.is_none() && subjects.is_empty()) {
        (_, true, true) => compile_each(any, "any", |raw| Ok(vec![compile(raw)?])),
        (true, false, true) => Ok(vec![compile_each(all, "all", compile)?]),
        (true, true, false) => Ok(vec![vec![Filter::compile(resources, subjects)?]]),
        _ => reject("set only one of any, all and resources"),
    }
}
