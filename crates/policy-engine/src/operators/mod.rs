//! The semantics of the condition operators on JSON values: equality, order and set membership.

mod amount;
mod compare;
mod element;
mod glob;
mod membership;
mod range;
mod value_set;
mod wildcard;

pub use self::{
    compare::{compare_durations, compare_order, describe_type, test_equality},
    element::{Element, Source, Split, has_wildcard, split_items},
    glob::StepBudget,
    membership::Membership,
    range::Range,
    value_set::ValueSet,
    wildcard::generate_samples,
};
