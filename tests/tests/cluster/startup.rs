//! An entrypoint, an exec probe and a `kubectl exec` are checked before their first instruction.

use anyhow::ensure;
use palisade_tests::{
    Namespace, Node, Verdict, get_condition, installation::delay_stream, manifest::*, wait_until,
};
use serde_json::{Value, json};

const MKTEMP: &str = "/usr/bin/mktemp";
const POD_COUNT: usize = 5;
const CONTAINER_COUNT: usize = 20;

#[test]
#[ignore = "needs a cluster"]
fn long_none_of_100_entrypoints_runs_with_the_label_on_the_pod() {
    let fixture = EntrypointFixture::new();
    fixture.ns.apply(&with_template_policy_label(fixture.build_job(), "strict"));
    fixture.assert_none_ran();
}

#[test]
#[ignore = "needs a cluster"]
fn none_of_100_entrypoints_runs_with_the_label_on_the_workload() {
    let fixture = EntrypointFixture::new();
    fixture.ns.apply(&with_policy_label(fixture.build_job(), "strict"));
    fixture.assert_none_ran();
}

#[test]
#[ignore = "needs a cluster"]
fn serial_long_none_of_100_entrypoints_runs_with_the_stream_delayed() {
    let fixture = EntrypointFixture::new();
    let ns = &fixture.ns;
    // Once this pod is enforced, the agent knows that the namespace has workload-level bindings.
    ns.apply(&with_policy_label(
        ns.build_workload("Deployment", "first", build_sleep_pod_spec()),
        "strict",
    ));
    ns.wait_until_enforced("strict", 1);

    let delay = delay_stream();
    ns.apply(&with_policy_label(fixture.build_job(), "strict"));
    wait_until("container creation to be denied", || {
        let pods = Value::from(ns.list_pods("starts")?).to_string();
        ensure!(pods.contains("CreateContainerError"), "no container has CreateContainerError");
        Ok(())
    });
    drop(delay);
    fixture.assert_none_ran();
}

/// Containers whose entrypoint creates a file on the node if it runs.
struct EntrypointFixture {
    ns: Namespace,
    output_directory: String,
}

impl EntrypointFixture {
    fn new() -> Self {
        let ns = Namespace::new("starts", Node::Host);
        ns.apply(&build_policy("strict", "protect", &[SLEEP]));
        ns.apply(&build_policy("lax", "protect", &[MKTEMP]));
        Self { output_directory: format!("/run/palisade-tests/{}", ns.name), ns }
    }

    fn build_pod(&self, names: impl Iterator<Item = String>) -> Value {
        let build_marker_container = |name: String| {
            let mut container = build_container(&name, DEBIAN, &[MKTEMP, "--tmpdir=/out"]);
            container["volumeMounts"] = json!([{"name": "out", "mountPath": "/out"}]);
            container
        };
        let volume = json!({"name": "out", "hostPath": {"path": self.output_directory, "type": "DirectoryOrCreate"}});
        json!({"containers": names.map(build_marker_container).collect::<Vec<_>>(), "volumes": [volume]})
    }

    fn build_job(&self) -> Value {
        let others = (1..CONTAINER_COUNT).map(|number| format!("c{number}"));
        let mut job =
            self.ns.build_workload("Job", "starts", self.build_pod(others.chain([APP.to_owned()])));
        job["spec"]["completionMode"] = "Indexed".into();
        job["spec"]["backoffLimitPerIndex"] = 0.into();
        job["spec"]["completions"] = POD_COUNT.into();
        job["spec"]["parallelism"] = POD_COUNT.into();
        job
    }

    fn assert_none_ran(&self) {
        let ns = &self.ns;
        ns.wait_for_object("job/starts", |job| {
            let finished_counts =
                ["failed", "succeeded"].map(|field| job["status"][field].as_u64().unwrap_or(0));
            finished_counts.iter().sum::<u64>() == POD_COUNT as u64
        });
        let count_markers =
            || ns.node.command("ls").arg(&self.output_directory).expect_success().lines().count();
        assert_eq!(count_markers(), 0);
        // The policy blocked each container, rather than some other failure.
        ns.wait_for_violations("strict", (POD_COUNT * CONTAINER_COUNT) as u64);

        let control =
            ns.build_workload("Job", "twin", self.build_pod([APP.to_owned()].into_iter()));
        ns.apply(&with_policy_label(control, "lax"));
        ns.wait_for_object("job/twin", |job| job["status"]["succeeded"] == 1);
        assert_eq!(count_markers(), 1);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn exec_probes_are_enforced() {
    check_exec_probes(Node::Host);
}

#[test]
#[ignore = "needs a cluster"]
fn guest_exec_probes_are_enforced() {
    check_exec_probes(Node::Guest);
}

fn check_exec_probes(node: Node) {
    let ns = Namespace::new("probes", node);
    ns.apply(&build_policy("web", "protect", &[SLEEP, UNAME]));
    for (name, program) in [("allowed", UNAME), ("unlisted", ID)] {
        let mut pod = build_sleep_pod_spec();
        pod["containers"][0]["readinessProbe"] =
            json!({"exec": {"command": [program]}, "periodSeconds": 2, "timeoutSeconds": 20});
        ns.apply(&with_policy_label(ns.build_workload("Pod", name, pod), "web"));
    }
    ns.wait_for_pod("allowed");
    assert_eq!(
        (ns.exec("allowed", UNAME), ns.exec("allowed", DATE)),
        (Verdict::Ran, Verdict::Blocked)
    );
    ns.wait_for_description("pod/unlisted", &format!("blocked {ID:?}"));
    assert_eq!(get_condition(&ns.get("pod/unlisted").unwrap(), "Ready")["status"], "False");

    ns.apply(&build_policy("web", "protect", &[SLEEP, UNAME, ID]));
    ns.wait_for_pod("unlisted");
}
