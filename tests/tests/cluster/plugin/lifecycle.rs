//! The plugin's commands from learning to protection and back.

use anyhow::ensure;
use palisade_tests::{Namespace, Node, Verdict, manifest::*, wait_until};
use serde_json::json;

use super::{
    assert_contains_all, get_workload_status, kubectl_palisade, wait_for_state, watch::Watch,
};

const WEB: &str = "deployment/web";

#[test]
#[ignore = "needs a cluster"]
fn deployment_is_promoted_protected_tuned_and_relearned() {
    let ns = Namespace::new("plugin", Node::Host);
    let run = |verb: &str, rest: &str| kubectl_palisade(&ns, verb).arg(WEB).args(rest);
    ns.apply(&ns.build_workload("Deployment", "web", build_sleep_pod_spec()));
    let pod = &ns.wait_for_pod("web");
    ns.wait_until_learned("deployments-web", APP, &[SLEEP]);
    run("protect", "").expect_failure("promote deployment/web --bind");
    run("promote", "--bind --dry-run=server").expect_success();
    assert_eq!(get_workload_status(&ns, WEB)["state"], "learning");

    run("promote", "").expect_success();
    let mut unbound = run("doctor", "");
    assert_contains_all(&unbound.output().stdout, &["PROBLEM", "deployments-web is not bound"]);
    run("promote", "--bind").expect_success();
    assert_eq!((ns.exec(pod, ID), ns.exec(pod, DATE)), (Verdict::Ran, Verdict::Ran));
    ns.wait_for_violations("deployments-web", 2);
    let row = get_workload_status(&ns, WEB);
    assert_eq!((&row["state"], &row["violations"]), (&json!("monitored"), &json!(2)));
    assert_eq!(row["backends"].as_array().unwrap().len(), 1);

    let declined = run("protect", "").input("n\n").output();
    assert_contains_all(&declined.stdout, &["would be blocked", ID, DATE]);
    assert_eq!(
        (declined.code, &get_workload_status(&ns, WEB)["state"]),
        (Some(1), &json!("monitored"))
    );
    run("allow", "--observed").expect_failure("--yes");
    assert_contains_all(
        &run("allow", "--observed").input("y\n").expect_success(),
        &["+ /usr/bin/id"],
    );
    run("deny", DATE).expect_success();
    run("protect", "--yes").expect_success();
    // No wait is needed: a plugin command returns after the node has applied the change.
    assert_eq!((ns.exec(pod, ID), ns.exec(pod, DATE)), (Verdict::Ran, Verdict::Blocked));
    assert_contains_all(&run("doctor", "").expect_success(), &["Protected.", "node/host"]);

    run("monitor", "--for 3s").expect_success();
    ns.wait_for_verdict(pod, APP, DATE, Verdict::Blocked);
    wait_for_state(&ns, WEB, "protected");

    run("relearn", "--dry-run").expect_success();
    run("monitor", "--as nobody").expect_failure("forbidden");
    assert_eq!(ns.exec(pod, DATE), Verdict::Blocked);
    run("relearn", "--yes").expect_success();
    assert!(!ns.exists("wp/deployments-web"));
    wait_until("learning to resume", || {
        ensure!(
            ns.exec(pod, UNAME) == Verdict::Ran
                && get_workload_status(&ns, WEB)["state"] == "learning"
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs a cluster"]
fn reported_paths_are_escaped_and_offered_only_if_allowable() {
    const SPECIAL_PATH: &str = "/tmp/a\n+ b: \u{1b}[2J\u{202e}";
    const SCRIPT: &str = "
import os, shutil, subprocess, sys
subprocess.run([shutil.copy('/usr/bin/bash', sys.argv[1]), '-c', ':'])
fd = os.memfd_create('x')
os.write(fd, open('/usr/bin/bash', 'rb').read())
os.execve(fd, ['x', '-c', ':'], {})";
    let ns = Namespace::new("plugin-text", Node::Host);
    ns.apply(&build_policy("web", "monitor", &[SLEEP, "/usr/bin/python3"]));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "web", build_sleep_pod_spec()), "web"));
    ns.wait_for_pod("web");
    let watch = Watch::start(&ns);
    watch.wait_for_line("PROGRAM");
    ns.kubectl("exec web -- /usr/bin/python3 -c").arg(SCRIPT).arg(SPECIAL_PATH).expect_success();
    watch.wait_for_line(r#""/tmp/a\n+ b: \u{1b}[2J\u{202e}""#);
    ns.wait_for_violations("web", 2);

    let output = kubectl_palisade(&ns, "allow web --observed --yes").output();
    assert_contains_all(&output.stderr, &["tampering", "no entry can allow it (memfd)"]);
    let yaml = kubectl_palisade(&ns, "export policy web").expect_success();
    for text in [
        &output.stdout,
        &output.stderr,
        &yaml,
        &kubectl_palisade(&ns, "violations -o json").expect_success(),
    ] {
        assert!(
            text.chars().all(|character| character == '\n' || (' '..='~').contains(&character)),
            "{text:?}"
        );
    }
    let applied = ns.kubectl("apply --dry-run=server -f -").input(yaml).json().unwrap();
    let expected = json!({"allowed": ["/usr/bin/python3", SLEEP], "mutable": [SPECIAL_PATH]});
    assert_eq!(applied["spec"]["rulesByContainer"][APP]["rules"]["executables"], expected);
}

#[test]
#[ignore = "needs a cluster"]
fn relearn_removes_label_from_pod_template() {
    let ns = Namespace::new("plugin-template", Node::Host);
    for (kind, name) in [("Deployment", "web"), ("StatefulSet", "db")] {
        ns.apply(&with_template_policy_label(
            ns.build_workload(kind, name, build_sleep_pod_spec()),
            "shared",
        ));
    }
    let doctor = kubectl_palisade(&ns, "doctor").arg(WEB).output();
    assert_contains_all(&doctor.stdout, &["the policy shared, which does not exist"]);
    ns.apply(&build_policy("shared", "protect", &[SLEEP]));
    ns.wait_until_enforced("shared", 2);

    let stdout = kubectl_palisade(&ns, "relearn shared --yes --timeout 2m").expect_success();
    assert_contains_all(
        &stdout,
        &["restarts its pods", "deployment/web unbound", "statefulset/db unbound"],
    );
    assert!(!ns.exists("wp/shared"));
    for proposal in ["deployments-web", "statefulsets-db"] {
        ns.wait_until_learned(proposal, APP, &[SLEEP]);
    }
}
