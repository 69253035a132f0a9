//! Measures the gate's webhook in a test cluster. Compared variants alternate, so that other load
//! affects both equally.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use palisade_tests::{CertificateAuthority, gate::Service};

use super::{
    connection::{Connection, PreparedRequest},
    fixture::{self, Fixture},
};
use crate::{
    measurement::{Measurement, compute_median},
    setup::{build_for_cluster, with_cluster},
};

const SERVICE_PROGRAM: &str = "gate-service";

/// One replica, so that the measured process receives every review, and no other component.
const HELM_VALUES: [&str; 3] = ["gate.replicas=1", "audit.enabled=false", "runtime.enabled=false"];

const CONNECTION_COUNT: usize = 8;
const ROUND_COUNT: usize = 25;
const ROUND_DURATION: Duration = Duration::from_millis(150);
const CREATE_COUNT: usize = 1000;
const CALL_COUNT: usize = 3000;
const IDENTICAL_CALL_COUNT: usize = 32;

pub fn run_benchmark() -> Result<Vec<Measurement>> {
    let build = build_for_cluster(&[SERVICE_PROGRAM])?;
    with_cluster(|cluster| {
        cluster.install(&build, &HELM_VALUES)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(measure_webhook(build.get_program_path(SERVICE_PROGRAM)?))
    })
}

async fn measure_webhook(service_program: &Path) -> Result<Vec<Measurement>> {
    let service = Service::start(service_program, CertificateAuthority::generate());
    let mut fixture = Fixture::set_up(&service).await?;
    let calls = measure_calls(&fixture, &service).await?;
    let (rates, creates) = (measure_throughput(&fixture).await?, measure_creates(&fixture).await?);
    fixture.add_unrelated_policies().await?;
    let many_policies_percent = compute_relative_rate(&measure_throughput(&fixture).await?);
    let few_policies_percent = compute_relative_rate(&rates);
    let throughput = [
        Measurement::new("reviews under 16 policies", compute_median(&rates[0]), "per second")
            .with_baseline(compute_median(&rates[1]).round()),
        Measurement::new("  relative to always-allow", few_policies_percent, "%")
            .with_min_target(50.0),
        Measurement::new("  with 1,000 more that do not match", many_policies_percent, "%")
            .with_min_target((few_policies_percent * 0.95).floor())
            .with_baseline(few_policies_percent.round()),
    ];
    Ok(throughput.into_iter().chain(creates).chain(calls).collect())
}

/// Returns the gate's rate as a percentage of the always-allow rate. The median of the per-round
/// ratios is the least sensitive to other load on the machine.
fn compute_relative_rate([gate_rates, allow_rates]: &[Vec<f64>; 2]) -> f64 {
    let ratios = gate_rates.iter().zip(allow_rates).map(|(gate, allow)| 100.0 * gate / allow);
    compute_median(&Vec::from_iter(ratios))
}

/// Measures reviews per second of a typical pod in each round, under the policies and under the
/// always-allow webhook.
async fn measure_throughput(fixture: &Fixture) -> Result<[Vec<f64>; 2]> {
    eprintln!("Posting reviews");
    let mut connections = try_join_all((0..CONNECTION_COUNT).map(|_| fixture.connect())).await?;
    let (evaluated, allowed) =
        (fixture.build_review(&fixture.pod), fixture.build_baseline_review(&fixture.pod));
    let mut measure_rate = async |message: &PreparedRequest| {
        let started = Instant::now();
        let counts = try_join_all(connections.iter_mut().map(async |connection| {
            let mut count = 0;
            while started.elapsed() < ROUND_DURATION {
                connection.expect_allowed(message).await?;
                count += 1;
            }
            anyhow::Ok(count)
        }));
        anyhow::Ok(f64::from(counts.await?.iter().sum::<u32>()) / started.elapsed().as_secs_f64())
    };
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..ROUND_COUNT {
        rates[0].push(measure_rate(&evaluated).await?);
        rates[1].push(measure_rate(&allowed).await?);
    }
    Ok(rates)
}

/// Measures each pod create in milliseconds, under the policies and under the always-allow webhook.
async fn measure_creates(fixture: &Fixture) -> Result<[Measurement; 2]> {
    eprintln!("Creating {CREATE_COUNT} pods under each webhook");
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..CREATE_COUNT {
        // A create's background work delays the next create, so the order alternates.
        for variant in [round % 2, (round + 1) % 2] {
            let namespace = [&fixture.policy_namespace, &fixture.baseline_namespace][variant];
            times[variant].push(measure_milliseconds(fixture.create_pod(namespace)).await?);
        }
    }
    let [create, baseline] = times.map(|samples| compute_median(&samples));
    Ok([
        Measurement::new("pod create under 16 policies, median", create, "ms")
            .with_baseline(round_to_hundredths(baseline)),
        Measurement::new("  added to always-allow", 100.0 * (create / baseline - 1.0), "%")
            .with_max_target(5.0),
    ])
}

async fn measure_calls(fixture: &Fixture, service: &Service) -> Result<[Measurement; 4]> {
    eprintln!("Making {CALL_COUNT} calls");
    let address = format!("{}:443", service.address);
    let mut direct = Connection::open(&address, &service.host, &service.ca.pem, true).await?;
    let mut gate = fixture.connect().await?;
    let [with_call, without_call, with_shared_call] =
        ["calling", "silent", "sharing"].map(|rule| fixture.build_review_for_rule(rule));
    let build_request = |path| PreparedRequest::get(&service.host, path);
    let (count, connections) = (build_request("/open/count/0"), build_request("/open/connections"));

    let (check_request, before) =
        (build_request(fixture::CHECK_PATH), direct.fetch_number(&connections).await?);
    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..CALL_COUNT {
        times[0].push(measure_milliseconds(gate.expect_allowed(&with_call)).await?);
        times[1].push(measure_milliseconds(gate.expect_allowed(&without_call)).await?);
        times[2].push(measure_milliseconds(direct.send(&check_request)).await?);
    }
    let opened_count = direct.fetch_number(&connections).await? - before;
    ensure!(opened_count > 0, "the gate did not call the service");

    let mut gate_connections =
        try_join_all((0..IDENTICAL_CALL_COUNT).map(|_| fixture.connect())).await?;
    let before = direct.fetch_number(&count).await?;
    try_join_all(
        gate_connections.iter_mut().map(|connection| connection.expect_allowed(&with_shared_call)),
    )
    .await?;
    let sent_count = direct.fetch_number(&count).await? - before - 1;
    let [with_call, without_call, service] = times.map(|samples| compute_median(&samples));
    let call = with_call - without_call;
    let requests_name = format!("requests for {IDENTICAL_CALL_COUNT} concurrent identical calls");
    Ok([
        Measurement::new("uncached call, median", call, "ms")
            .with_baseline(round_to_hundredths(service)),
        Measurement::new("  added to the service's latency", call - service, "ms")
            .with_max_target(0.3),
        Measurement::new(format!("connections for {CALL_COUNT} calls"), opened_count as f64, "")
            .with_max_target(1.0),
        Measurement::new(requests_name, sent_count as f64, "").with_max_target(1.0),
    ])
}

fn round_to_hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

async fn measure_milliseconds<T>(operation: impl Future<Output = Result<T>>) -> Result<f64> {
    let started = Instant::now();
    operation.await?;
    Ok(started.elapsed().as_secs_f64() * 1e3)
}
