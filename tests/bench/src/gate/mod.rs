//! Benchmarks of the gate component and of its offline commands.

mod connection;
mod fixture;
pub mod offline;
pub mod webhook;
