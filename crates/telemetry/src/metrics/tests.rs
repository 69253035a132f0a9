//! The names and values that Prometheus scrapes.

use super::*;

fn create_registry() -> Registry {
    Registry::new("test", "palisade.test", Resource::builder_empty().build(), 3000).unwrap()
}

fn scrape_samples(registry: &Registry) -> Vec<String> {
    let text = registry.encode_text().unwrap();
    let samples = text.lines().filter(|line| line.starts_with("palisade"));
    let mut samples: Vec<_> = samples.map(str::to_owned).collect();
    samples.sort();
    samples
}

#[test]
fn exports_each_instrument_under_its_prometheus_name() {
    let registry = create_registry();
    registry.add_counter("unused", "Help");
    registry.add_counters("calls", "Help", ["outcome"]).with_label_values(&["ok"]).add(3);
    registry.add_gauge("agents", "Help").set(7);
    registry.add_computed_gauge("stream.connected", "Help", || 1);
    registry.add_histogram("call_seconds", "Help", vec![0.5, 2.0]).record(1.5, &[]);
    let expected = [
        "palisade_test_agents 7",
        r#"palisade_test_call_seconds_bucket{le="+Inf"} 1"#,
        r#"palisade_test_call_seconds_bucket{le="0.5"} 0"#,
        r#"palisade_test_call_seconds_bucket{le="2"} 1"#,
        "palisade_test_call_seconds_count 1",
        "palisade_test_call_seconds_sum 1.5",
        r#"palisade_test_calls_total{outcome="ok"} 3"#,
        "palisade_test_stream_connected 1",
        "palisade_test_unused_total 0",
    ];
    assert_eq!(scrape_samples(&registry), expected);
    assert_eq!(scrape_samples(&registry), expected, "a scrape changed a value");
}

#[test]
fn removed_series_are_no_longer_exported() {
    let registry = create_registry();
    let labels = ["policy", "rule"];
    let families = [
        registry.add_counters("count", "Help", labels),
        registry.add_gauges("state", "Help", labels),
    ];
    for family in &families {
        for values in [["a", "x"], ["a", "y"], ["b", "a"]] {
            family.with_label_values(&values).inc();
        }
    }
    assert_eq!(scrape_samples(&registry).len(), 6);
    families.iter().for_each(|family| family.remove_series(&["a"]));
    let expected = [
        r#"palisade_test_count_total{policy="b",rule="a"} 1"#,
        r#"palisade_test_state{policy="b",rule="a"} 1"#,
    ];
    assert_eq!(scrape_samples(&registry), expected);
}

#[test]
fn keeps_more_series_than_the_sdk_default_limit() {
    let registry = create_registry();
    let family = registry.add_counters("count", "Help", ["rule"]);
    (0..3000).for_each(|index| family.with_label_values(&[&index.to_string()]).inc());
    assert_eq!(scrape_samples(&registry).len(), 3000);
}
