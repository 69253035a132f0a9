//! The variables that are in scope for an expression, and static facts about their values.

use super::{error::QueryError, operation_use::OperationUse};
use crate::request::{FieldMask, Path, images};

/// Identifies a variable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Root {
    Request,
    Images,
    ServiceAccountName,
    ServiceAccountNamespace,
    /// A context entry or a loop's variable, by its slot index within the rule.
    Slot(usize),
}

/// The compile-time facts about a value.
#[derive(Clone, Default)]
pub struct Origin {
    /// The request paths that the value can come from. The field mask may select only parts of them
    /// so far.
    pub paths: Vec<Path>,
    pub taint: Taint,
    pub operation_use: OperationUse,
}

impl Origin {
    /// Returns the facts about a value that can come from either origin.
    pub fn merge(mut self, other: Self) -> Self {
        self.paths.extend(other.paths);
        let operation_use = self.operation_use.merge(other.operation_use);
        Self { taint: self.taint.merge(other.taint), operation_use, ..self }
    }
}

impl From<OperationUse> for Origin {
    fn from(operation_use: OperationUse) -> Self {
        Self { operation_use, ..Self::default() }
    }
}

/// Whether the requester controls any of a value's text.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Taint {
    /// The value is derived from the request.
    pub direct: bool,
    /// The value comes from a service that was sent request data and can echo that data.
    pub echoed: bool,
}

impl Taint {
    pub fn merge(self, other: Self) -> Self {
        Self { direct: self.direct | other.direct, echoed: self.echoed | other.echoed }
    }
}

impl FromIterator<Self> for Taint {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        parts.into_iter().fold(Self::default(), Self::merge)
    }
}

const BUILT_IN: [(&str, Root); 4] = [
    ("request", Root::Request),
    ("images", Root::Images),
    ("serviceAccountName", Root::ServiceAccountName),
    ("serviceAccountNamespace", Root::ServiceAccountNamespace),
];

#[derive(Default)]
pub struct Scope {
    /// The name, slot and origin of each variable. A later entry shadows an earlier one.
    pub names: Vec<(String, usize, Origin)>,
    /// The request fields that the rule's expressions read.
    pub field_mask: FieldMask,
}

impl Scope {
    pub fn is_built_in(name: &str) -> bool {
        let base_name = name.trim_end_matches(|character: char| character.is_ascii_digit());
        BUILT_IN.iter().any(|variable| variable.0 == name)
            || ["element", "elementIndex"].contains(&base_name)
    }

    pub fn resolve_variable(&mut self, name: &str) -> Result<(Root, Origin), QueryError> {
        if let Some((_, slot, origin)) = self.names.iter().rfind(|variable| variable.0 == name) {
            return Ok((Root::Slot(*slot), origin.clone()));
        }
        let Some(&(_, root)) = BUILT_IN.iter().find(|variable| variable.0 == name) else {
            let mut names = BUILT_IN.map(|variable| variable.0).to_vec();
            names.extend(self.names.iter().map(|variable| &*variable.0));
            let names = names.join(", ");
            return Err(QueryError::UnknownVariable { name: name.to_owned(), names });
        };
        let mut origin = Origin::default();
        origin.taint.direct = true;
        if root == Root::Images {
            images::iter_source_paths()
                .for_each(|path| self.field_mask.insert_path(&path).select_all());
        } else if root == Root::Request {
            origin.paths.push(Path::new());
            origin.operation_use = OperationUse::from_request();
        }
        Ok((root, origin))
    }
}
