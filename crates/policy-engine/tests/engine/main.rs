//! End-to-end tests of the engine: policies and requests as input, verdicts and calls as output.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod calls;
mod comparisons;
mod conditions;
mod deletions;
mod functions;
mod harness;
mod limits;
mod matching;
mod templates;
mod validation;
mod wildcards;
