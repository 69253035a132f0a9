//! ClusterPolicy: admission rules that can call a JSON service. The schema follows Kyverno's.

mod context;
mod matching;
mod policy;
mod validation;

use schemars::{Schema, SchemaGenerator, json_schema};

pub use self::{context::*, matching::*, policy::*, validation::*};

/// The schema of a field that takes JSON of any type.
fn build_any_json_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "x-kubernetes-preserve-unknown-fields": true })
}
