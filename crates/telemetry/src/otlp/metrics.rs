//! Exports metrics.

use std::time::Duration;

use anyhow::Result;
use opentelemetry_otlp::{MetricExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use tokio::runtime::Handle;

use super::transport::{Transport, load_transport};

/// An OTLP metric exporter. The SDK calls the exporter from a dedicated thread, so this type holds
/// a handle on the Tokio runtime that the gRPC and HTTP clients require.
pub struct BlockingExporter(MetricExporter, Handle);

/// Builds the metric exporter, or returns `None` if metric export is not configured or is disabled.
/// Must be called within a Tokio runtime.
pub fn build_metric_exporter() -> Result<Option<BlockingExporter>> {
    let exporter = match load_transport("METRICS")? {
        None => return Ok(None),
        Some(Transport::Grpc(tls)) => {
            MetricExporter::builder().with_tonic().with_tls_config(tls).build()?
        }
        Some(Transport::Http(client)) => {
            MetricExporter::builder().with_http().with_http_client(client).build()?
        }
    };
    Ok(Some(BlockingExporter(exporter, Handle::current())))
}

impl PushMetricExporter for BlockingExporter {
    fn export(&self, metrics: &ResourceMetrics) -> impl Future<Output = OTelSdkResult> + Send {
        std::future::ready(self.1.block_on(self.0.export(metrics)))
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.0.temporality()
    }
}
