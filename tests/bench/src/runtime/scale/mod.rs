//! Measures the installed controller and the real API server with simulated nodes.

mod leader;
mod objects;
mod simulated_agents;

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use palisade_api::names::condition::ENFORCED;
use palisade_tests::{
    Api, Node, PALISADE_API_PATH, get_condition, kubectl, wait_until_with_timeout,
};
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};

use self::{
    leader::Leader,
    objects::{NODES_PER_BLOCK, REPLICAS, WORKLOADS_PER_BLOCK},
    simulated_agents::SimulatedAgents,
};
use crate::measurement::Measurement;

/// Each cluster size to measure, in blocks of [`NODES_PER_BLOCK`] nodes.
const BLOCK_COUNTS: [usize; 2] = [1, 10];

const TIMEOUT: Duration = Duration::from_secs(900);

/// Longer than the controller's minimum interval between two writes of one object.
const WRITE_QUIET_PERIOD: Duration = Duration::from_secs(2);

/// Longer than the controller's grace period before it reports an agent as disconnected.
const RECONNECT_QUIET_PERIOD: Duration = Duration::from_secs(12);

/// Longer than the interval of the controller's periodic sweep.
const IDLE_WINDOW: Duration = Duration::from_secs(32);

struct Cluster {
    api: Api,
    agents: SimulatedAgents,
    statuses: watch::Receiver<Statuses>,
    block_count: usize,
    measurements: Vec<Measurement>,
}

/// The state observed by a watch of the policies.
#[derive(Default)]
struct Statuses {
    /// The policies whose current generation is enforced on all of their nodes.
    enforced: HashSet<String>,
    write_count: usize,
    last_write: Option<Instant>,
}

pub async fn run_benchmark() -> Result<Vec<Measurement>> {
    // These components would evict the pods of nodes that have no kubelet.
    for daemon in ["kube-controller-manager", "kube-scheduler"] {
        let stop = Node::Host.command("start-stop-daemon --stop --oknodo --retry 20 --pidfile");
        stop.arg(format!("/run/{daemon}.pid")).try_run()?;
    }
    let (api, (status_sender, statuses)) =
        (Api::connect(None).await?, watch::channel(Statuses::default()));
    let mut cluster = Cluster {
        api: api.clone(),
        agents: SimulatedAgents::new()?,
        statuses,
        block_count: 0,
        measurements: Vec::new(),
    };
    tokio::spawn(async move {
        let on_change =
            |policy: &Value| status_sender.send_modify(|statuses| statuses.record(policy));
        let result = api.watch(&format!("{PALISADE_API_PATH}/workloadpolicies"), on_change).await;
        eprintln!("The policy watch ended: {result:?}");
    });
    for block_count in BLOCK_COUNTS {
        cluster.scale_up(block_count).await?;
        cluster.measure_idle().await?;
        cluster.measure_edit().await?;
        let old_leader = cluster.measure_reconnect().await?;
        cluster.measure_failover(old_leader).await?;
    }
    Ok(cluster.measurements)
}

impl Cluster {
    fn record(&mut self, name: &str, value: f64, unit: &str, max_target: Option<f64>) {
        let name = format!("{} nodes: {name}", self.block_count * NODES_PER_BLOCK);
        let measurement = Measurement::new(name, value, unit);
        self.measurements.push(match max_target {
            Some(target) => measurement.with_max_target(target),
            None => measurement,
        });
    }

    async fn scale_up(&mut self, block_count: usize) -> Result<()> {
        for block in self.block_count..block_count {
            eprintln!("Growing to {} nodes", (block + 1) * NODES_PER_BLOCK);
            let tokens = objects::add_nodes(&self.api, block).await?;
            objects::add_workloads(&self.api, block).await?;
            tokens.into_iter().for_each(|token| self.agents.add_agent(token));
            objects::add_policies(&self.api, block).await?;
        }
        self.block_count = block_count;
        self.wait_until_stable(WRITE_QUIET_PERIOD).await?;
        // The controller creates each tuning after its policy.
        let tunings = || kubectl("get workloadpolicytunings --all-namespaces --no-headers");
        wait_until_with_timeout(TIMEOUT, "the tunings", || {
            ensure!(
                tunings().try_run()?.lines().count() == block_count * WORKLOADS_PER_BLOCK,
                "some tunings are missing"
            );
            Ok(())
        });
        Ok(())
    }

    async fn measure_idle(&mut self) -> Result<()> {
        let leader = Leader::find()?;
        let (writes_before, cpu_before, start) =
            (self.count_api_writes().await?, leader.read_cpu_seconds()?, Instant::now());
        sleep(IDLE_WINDOW).await;
        let millicores =
            (leader.read_cpu_seconds()? - cpu_before) * 1e3 / start.elapsed().as_secs_f64();
        let write_count = self.count_api_writes().await? - writes_before;
        self.record("API writes when idle", write_count, "", Some(0.0));
        self.record("controller CPU when idle", millicores, "millicores", None);
        Ok(())
    }

    async fn measure_edit(&mut self) -> Result<()> {
        let workload = self.block_count * WORKLOADS_PER_BLOCK - 1;
        let affected_nodes: Vec<_> =
            (0..REPLICAS).map(|pod| objects::get_node_index(workload, pod)).collect();
        let path = "/spec/rulesByContainer/app/rules/executables/allowed/-";
        let patch = json!([{"op": "add", "path": path, "value": "/usr/bin/id"}]);
        self.agents.take_received_bytes();
        let write_count = self.statuses.borrow().write_count;
        let edit = kubectl("patch --type=json --namespace").arg(objects::namespace_name(workload));
        edit.arg("workloadpolicy")
            .arg(objects::workload_name(workload))
            .arg("-p")
            .arg(patch)
            .try_run()?;
        self.statuses.wait_for(|statuses| statuses.write_count > write_count).await?;
        self.wait_until_stable(WRITE_QUIET_PERIOD).await?;

        let bytes = self.agents.take_received_bytes();
        ensure!(
            affected_nodes.iter().all(|node| bytes[*node] > 0),
            "an affected node did not receive the edit"
        );
        let affected_bytes: usize = affected_nodes.iter().map(|node| bytes[*node]).sum();
        let unaffected_bytes = bytes.iter().sum::<usize>() - affected_bytes;
        self.record("an edit, to its six nodes", affected_bytes as f64, "bytes", None);
        self.record("an edit, to all others", unaffected_bytes as f64, "bytes", Some(0.0));
        Ok(())
    }

    async fn measure_reconnect(&mut self) -> Result<Leader> {
        let leader = Leader::find()?;
        let (cpu_before, start) = (leader.read_cpu_seconds()?, Instant::now());
        self.agents.disconnect_all();
        self.measure_convergence("all reconnect", start).await?;
        self.record("  controller CPU", leader.read_cpu_seconds()? - cpu_before, "s", None);
        Ok(leader)
    }

    async fn measure_failover(&mut self, old_leader: Leader) -> Result<()> {
        let (memory, start) = (old_leader.read_peak_rss()?, Instant::now());
        old_leader.stop()?;
        self.measure_convergence("the leader is replaced", start).await?;
        let new_leader = Leader::find()?;
        self.record("  controller CPU", new_leader.read_cpu_seconds()?, "s", None);
        self.record(
            "controller peak RSS",
            memory.max(new_leader.read_peak_rss()?),
            "MiB",
            Some(200.0),
        );
        Ok(())
    }

    /// Reports the time until every agent has its full policy map again and every status is final.
    async fn measure_convergence(&mut self, name: &str, start: Instant) -> Result<()> {
        let write_count = self.statuses.borrow().write_count;
        let synced_at = loop {
            ensure!(start.elapsed() < TIMEOUT, "some agents did not resync within {TIMEOUT:?}");
            match self.agents.get_last_sync_time(start) {
                Some(synced_at) => break synced_at,
                None => sleep(Duration::from_millis(100)).await,
            }
        };
        self.wait_until_stable(RECONNECT_QUIET_PERIOD).await?;
        let Statuses { last_write, write_count: final_write_count, .. } = *self.statuses.borrow();
        let end = last_write.map_or(synced_at, |write| write.max(synced_at));
        self.record(name, (end - start).as_secs_f64(), "s", Some(10.0));
        self.record("  status writes", (final_write_count - write_count) as f64, "", None);
        Ok(())
    }

    /// Waits until every policy is enforced and no status has been written for `quiet_period`.
    async fn wait_until_stable(&mut self, quiet_period: Duration) -> Result<()> {
        let (start, policy_count) = (Instant::now(), self.block_count * WORKLOADS_PER_BLOCK);
        loop {
            let result = tokio::time::timeout(quiet_period, self.statuses.changed()).await;
            let enforced = self.statuses.borrow_and_update().enforced.len();
            match result {
                Err(_elapsed) if enforced == policy_count => return Ok(()),
                Ok(changed) => changed?,
                Err(_elapsed) => {}
            }
            ensure!(
                start.elapsed() < TIMEOUT,
                "{enforced} of {policy_count} policies are enforced"
            );
        }
    }

    /// Counts the API server's writes from all clients, except Leases and kubelet's Node heartbeat.
    async fn count_api_writes(&self) -> Result<f64> {
        let has_label = |line: &str, label: &str, values: &[&str]| {
            values.iter().any(|value| line.contains(&format!(",{label}=\"{value}\"")))
        };
        let metrics = self.api.get_text("/metrics").await?;
        let series = metrics.lines().filter(|line| {
            line.starts_with("apiserver_request_total{")
                && has_label(line, "verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"])
                && !has_label(line, "resource", &["leases", "nodes"])
        });
        let counts = series.filter_map(|line| line.rsplit(' ').next()).map(str::parse::<f64>);
        let total = counts.sum::<Result<f64, _>>()?;
        ensure!(total > 0.0, "the API server's metrics contain no write request");
        Ok(total)
    }
}

impl Statuses {
    fn record(&mut self, policy: &Value) {
        let (metadata, status) = (&policy["metadata"], &policy["status"]);
        let is_enforced = status["observedGeneration"] == metadata["generation"]
            && status["nodesUpToDate"] == REPLICAS
            && get_condition(policy, ENFORCED)["status"] == "True";
        match is_enforced {
            true => self.enforced.insert(metadata["name"].to_string()),
            false => self.enforced.remove(&metadata["name"].to_string()),
        };
        (self.write_count, self.last_write) = (self.write_count + 1, Some(Instant::now()));
    }
}
