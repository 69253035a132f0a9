//! OpenTelemetry metrics, exported in Prometheus's text format and over OTLP.
//!
//! Counters and gauges are observable instruments that read a [`Series`]. Unlike a synchronous
//! instrument, a series costs one atomic operation to update, is exported while it is still 0, and
//! can be removed when the object that it describes is deleted.

mod series;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};
use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, Meter, MeterProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{Instrument, InstrumentKind, SdkMeterProvider, Stream};
use prometheus::TextEncoder;

pub use self::series::{Family, Series};
use crate::otlp::build_metric_exporter;

/// A distribution of values, such as durations in seconds.
pub type Histogram = opentelemetry::metrics::Histogram<f64>;

/// Creates the metrics of one process.
///
/// The metric `name` is `{prefix}.{name}` over OTLP. For Prometheus, each dot becomes an underscore
/// and a counter gets the suffix `_total`.
#[derive(Clone)]
pub struct Registry {
    prefix: &'static str,
    meter: Meter,
    prometheus: prometheus::Registry,
}

impl Registry {
    /// Creates a registry for the rest of the process's life. If OTLP export is configured, this
    /// starts it, and must be called within a Tokio runtime.
    ///
    /// The SDK reserves memory for `max_series` series of each counter and gauge, and merges any
    /// further ones into a series with the label `otel_metric_overflow`.
    pub fn new(
        scope: &'static str,
        prefix: &'static str,
        resource: Resource,
        max_series: usize,
    ) -> Result<Self> {
        let prometheus = prometheus::Registry::new();
        let reader = opentelemetry_prometheus::exporter()
            .with_registry(prometheus.clone())
            .scope_info_enabled(false)
            .build()?;
        let view = move |instrument: &Instrument| {
            let stream = Stream::builder().with_cardinality_limit(max_series).build().ok();
            // A view would replace a histogram's boundaries with the default ones.
            stream.filter(|_| instrument.kind() != InstrumentKind::Histogram)
        };
        let mut builder =
            SdkMeterProvider::builder().with_resource(resource).with_reader(reader).with_view(view);
        if let Some(exporter) =
            build_metric_exporter().context("cannot export metrics over OTLP")?
        {
            builder = builder.with_periodic_exporter(exporter);
        }
        let provider = builder.build();
        let meter = provider.meter(scope);
        // Dropping the provider would block on a final export, on the thread that must perform it.
        std::mem::forget(provider);
        Ok(Self { prefix, meter, prometheus })
    }

    /// Creates a counter without labels.
    pub fn add_counter(&self, name: &str, help: &'static str) -> Series {
        self.add_counters(name, help, []).with_label_values(&[])
    }

    /// Creates a gauge without labels.
    pub fn add_gauge(&self, name: &str, help: &'static str) -> Series {
        self.add_gauges(name, help, []).with_label_values(&[])
    }

    /// Creates a counter with the label names `labels`.
    pub fn add_counters<const N: usize>(
        &self,
        name: &str,
        help: &'static str,
        labels: [&'static str; N],
    ) -> Family<N> {
        let family = Family::default();
        let counter = self.meter.u64_observable_counter(self.qualify_name(name));
        counter.with_description(help).with_callback(build_callback(&family, labels)).build();
        family
    }

    /// Creates a gauge with the label names `labels`.
    pub fn add_gauges<const N: usize>(
        &self,
        name: &str,
        help: &'static str,
        labels: [&'static str; N],
    ) -> Family<N> {
        let family = Family::default();
        let gauge = self.meter.u64_observable_gauge(self.qualify_name(name));
        gauge.with_description(help).with_callback(build_callback(&family, labels)).build();
        family
    }

    /// Creates a gauge whose value `read` returns at each export.
    pub fn add_computed_gauge(
        &self,
        name: &str,
        help: &'static str,
        read: impl Fn() -> u64 + Send + Sync + 'static,
    ) {
        let gauge = self.meter.u64_observable_gauge(self.qualify_name(name));
        gauge.with_description(help).with_callback(move |gauge| gauge.observe(read(), &[])).build();
    }

    /// Creates a histogram whose buckets end at `boundaries`. It is exported once it has a value.
    pub fn add_histogram(&self, name: &str, help: &'static str, boundaries: Vec<f64>) -> Histogram {
        let histogram = self.meter.f64_histogram(self.qualify_name(name));
        histogram.with_description(help).with_boundaries(boundaries).build()
    }

    /// Returns the current values in Prometheus's text format.
    pub fn encode_text(&self) -> Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.prometheus.gather())?)
    }

    fn qualify_name(&self, name: &str) -> String {
        format!("{}.{name}", self.prefix)
    }
}

fn build_callback<const N: usize>(
    family: &Family<N>,
    labels: [&'static str; N],
) -> impl Fn(&dyn AsyncInstrument<u64>) + use<N> {
    let family = family.clone();
    move |instrument| {
        for (values, series) in family.lock().iter() {
            let attributes: [_; N] =
                std::array::from_fn(|index| KeyValue::new(labels[index], values[index].clone()));
            instrument.observe(series.get(), &attributes);
        }
    }
}
