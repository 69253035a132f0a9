//! The OpenTelemetry resource that identifies the exporting process.

use std::env;

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;

/// Builds a resource from `attributes` and the crate's version. `service` is the service name,
/// unless `OTEL_SERVICE_NAME` or `OTEL_RESOURCE_ATTRIBUTES` sets one.
pub fn build_resource(service: &'static str, attributes: &[(&'static str, &str)]) -> Resource {
    let version = [("service.version", env!("CARGO_PKG_VERSION"))];
    let attributes = attributes.iter().chain(&version);
    let resource = Resource::builder()
        .with_attributes(attributes.map(|(name, value)| KeyValue::new(*name, value.to_string())));
    let has_configured_name = env::var_os("OTEL_SERVICE_NAME").is_some()
        || env::var("OTEL_RESOURCE_ATTRIBUTES").is_ok_and(|pairs| {
            pairs.split(',').any(|pair| pair.trim().starts_with("service.name="))
        });
    if has_configured_name { resource.build() } else { resource.with_service_name(service).build() }
}
