//! Metrics, health endpoints and log export for the agent and the controller.
//!
//! OTLP export uses gRPC or HTTP, and is configured by the standard `OTEL_*` environment variables.

mod log_filter;
pub mod metrics;
mod otlp;
pub mod server;

pub use self::log_filter::RepeatFilter;
pub use self::otlp::{Attributes, LogExporter, build_resource};
