//! Benchmark results, their percentiles and their output formats.

use serde_json::json;

/// One benchmark result.
pub struct Measurement {
    name: String,
    unit: String,
    value: f64,
    target: Option<f64>,
    /// Whether `target` is a minimum. Otherwise `target` is a maximum.
    higher_is_better: bool,
    /// The best known result of a comparable tool.
    baseline: Option<f64>,
}

impl Measurement {
    /// Creates a result with no target and no baseline.
    pub fn new(name: impl Into<String>, value: f64, unit: &str) -> Self {
        Self {
            name: name.into(),
            unit: unit.to_owned(),
            value,
            target: None,
            higher_is_better: false,
            baseline: None,
        }
    }

    /// Sets the highest acceptable value.
    pub fn with_max_target(self, target: f64) -> Self {
        Self { target: Some(target), ..self }
    }

    /// Sets the lowest acceptable value.
    pub fn with_min_target(self, target: f64) -> Self {
        Self { higher_is_better: true, ..self.with_max_target(target) }
    }

    /// Sets the result of a comparable tool.
    pub fn with_baseline(self, baseline: f64) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    fn meets_target(&self) -> Option<bool> {
        let compare = if self.higher_is_better { f64::ge } else { f64::le };
        self.target.map(|target| compare(&self.value, &target))
    }
}

/// Prints `measurements` as a JSON array.
pub fn print_json(measurements: &[Measurement]) {
    let entries = measurements.iter().map(|measurement| {
        let Measurement { name, unit, value, target, baseline, .. } = measurement;
        json!({
            "name": name, "unit": unit, "value": value,
            "target": target, "baseline": baseline, "met": measurement.meets_target(),
        })
    });
    println!("{:#}", entries.collect::<serde_json::Value>());
}

/// Prints one row for each of `measurements`, and marks the missed targets.
pub fn print_table(measurements: &[Measurement]) {
    let print_row = |[name, value, target, baseline, unit, verdict]: [&str; 6]| {
        let line = format!("{name:<44} {value:>9} {target:>7} {baseline:>9}  {unit:<13}{verdict}");
        println!("{}", line.trim_end());
    };
    let format_optional =
        |value: Option<f64>| value.map(|number| number.to_string()).unwrap_or_default();
    print_row(["", "measured", "target", "baseline", "", ""]);
    for measurement in measurements {
        let decimals = if measurement.value < 50.0 { 2 } else { 0 };
        print_row([
            &measurement.name,
            &format!("{:.decimals$}", measurement.value),
            &format_optional(measurement.target),
            &format_optional(measurement.baseline),
            &measurement.unit,
            if measurement.meets_target() == Some(false) { "MISSED" } else { "" },
        ]);
    }
}

/// Returns the nearest-rank percentile of `samples`, which must not be empty.
pub fn compute_percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

/// Returns the median of `samples`, which must not be empty.
pub fn compute_median(samples: &[f64]) -> f64 {
    compute_percentile(samples, 50)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentile_uses_nearest_rank() {
        let samples: Vec<_> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(
            (compute_percentile(&samples, 50), compute_percentile(&samples, 99)),
            (100.0, 198.0)
        );
        assert_eq!(compute_percentile(&[3.0, 1.0, 2.0], 50), 2.0);
    }
}
