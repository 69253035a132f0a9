//! Starts and stops 1,000 protected containers, each of which has one exec denied.

use std::{thread, time::Duration};

use anyhow::ensure;
use palisade_tests::{Agent, Namespace, Node, manifest::*, wait_until, wait_until_with_timeout};
use serde_json::{Value, json};

use crate::measurement::Measurement;

const AGENT: Agent = Agent(Node::Host);
const CONTAINERS_PER_POD: usize = 25;
const POD_COUNT: usize = 40;

/// The agent waits for an RCU grace period, and then returns freed memory every five seconds.
const CLEANUP_DELAY: Duration = Duration::from_secs(8);

pub fn run_benchmark() -> Vec<Measurement> {
    let ns = Namespace::new("churn", Node::Host);
    let names = (0..CONTAINERS_PER_POD).map(|index| format!("c{index}"));
    let rules_by_container =
        names.clone().map(|name| (name, json!({"rules": build_rules(&["/bin/sh"])})));
    let spec = json!({"mode": "protect", "rulesByContainer": Value::from_iter(rules_by_container)});
    ns.apply(&build_resource("WorkloadPolicy", "churn", spec));
    let containers = names.map(|name| build_container(&name, DEBIAN, &["sh", "-c", "id; exit 0"]));
    let pod = json!({"containers": Vec::from_iter(containers)});

    let run_job = |name: &str, pod_count: usize, total_pod_count: usize| {
        let mut job = ns.build_workload("Job", name, pod.clone());
        job["spec"]["completions"] = pod_count.into();
        job["spec"]["parallelism"] = 3.into();
        ns.apply(&with_policy_label(job, "churn"));
        wait_until_with_timeout(Duration::from_secs(1200), "the job", || {
            ns.kubectl("wait --for=condition=Complete --timeout=1m job").arg(name).try_run()
        });
        ns.wait_for_violations("churn", (total_pod_count * CONTAINERS_PER_POD) as u64);
        ns.kubectl("delete --cascade=foreground job").arg(name).expect_success();
        // The agent keeps a pod's state file until kubelet garbage-collects the sandbox, which
        // takes a minute.
        wait_until("the sandboxes to be removed", || {
            let list = Node::Host.command("ctr --namespace k8s.io containers list --quiet");
            let remaining = list
                .arg(format!(r#"labels."io.kubernetes.pod.namespace"=={}"#, ns.name))
                .try_run()?;
            ensure!(remaining.is_empty(), "{remaining}");
            Ok(())
        });
        thread::sleep(CLEANUP_DELAY);
        let resource_counts =
            [AGENT.count_descriptors(), AGENT.count_map_entries(), AGENT.count_state_files()];
        (resource_counts.map(|count| count as f64), AGENT.read_memory_kib() as f64)
    };
    // Warm-up: the first containers make the agent allocate its tables and buffers.
    let (before, memory_before) = run_job("first", 3, 3);
    eprintln!("Starting and stopping 1,000 containers");
    let (after, memory_after) = run_job("second", POD_COUNT, POD_COUNT + 3);
    // A leak would grow by the same amount again. A heap at its working size would not grow.
    eprintln!("Starting and stopping 1,000 more");
    let (_, memory_final) = run_job("third", POD_COUNT, 2 * POD_COUNT + 3);

    let leaks = ["descriptors", "map entries", "files"].iter().enumerate().map(|(index, name)| {
        let name = format!("{name} left by 1,000 containers");
        Measurement::new(name, after[index] - before[index], "").with_max_target(0.0)
    });
    let memory = [
        Measurement::new("agent heap and stacks before them", memory_before, "KiB"),
        Measurement::new("agent heap and stacks after them", memory_after, "KiB"),
        Measurement::new("agent heap and stacks after 1,000 more", memory_final, "KiB"),
    ];
    leaks.chain(memory).collect()
}
