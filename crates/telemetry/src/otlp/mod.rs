//! The OTLP exporters, and the resource and transport settings that they share.

mod logs;
mod metrics;
mod resource;
mod transport;

pub use self::logs::{Attributes, LogExporter};
pub(crate) use self::metrics::build_metric_exporter;
pub use self::resource::build_resource;
