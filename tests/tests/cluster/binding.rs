//! Which policy a pod is bound to, and how the policy's status reports the binding.

use palisade_tests::{Namespace, Node, Verdict, manifest::*};
use serde_json::json;

#[test]
#[ignore = "needs a cluster"]
fn pod_label_overrides_workload_label_and_orphaned_pod_stays_bound() {
    let ns = Namespace::new("binding", Node::Host);
    ns.apply(&build_policy("outer", "protect", &[SLEEP, UNAME]));
    ns.apply(&build_policy("own", "protect", &[SLEEP, ID]));
    ns.apply(&with_policy_label(
        ns.build_workload("Deployment", "web", build_sleep_pod_spec()),
        "outer",
    ));
    let pod = &ns.wait_for_pod("web");
    let get_verdicts = || (ns.exec(pod, UNAME), ns.exec(pod, ID));
    assert_eq!(get_verdicts(), (Verdict::Ran, Verdict::Blocked));

    ns.bind(&format!("pod/{pod}"), "own");
    ns.wait_until_enforced("own", 1);
    assert_eq!(get_verdicts(), (Verdict::Blocked, Verdict::Ran));
    ns.wait_for_description(&format!("pod/{pod}"), "Bound to WorkloadPolicy own");

    ns.unbind(&format!("pod/{pod}"));
    ns.wait_until_enforced("outer", 1);
    ns.kubectl("delete deployment/web --cascade=orphan").expect_success();
    ns.wait_for_object("wp/outer", |policy| {
        policy["status"]["usedBy"] == json!([format!("Pod/{pod}")])
    });
    assert_eq!(get_verdicts(), (Verdict::Ran, Verdict::Blocked));
}

#[test]
#[ignore = "needs a cluster"]
fn missing_policy_blocks_only_pod_that_names_it() {
    let ns = Namespace::new("missing", Node::Host);
    ns.apply(&with_policy_label(ns.build_workload("Pod", "held", build_sleep_pod_spec()), "later"));
    ns.apply(&ns.build_workload("Pod", "other", build_sleep_pod_spec()));
    ns.wait_for_pod("other");
    let blocked_pod = ns.wait_for_object("pod/held", |pod| {
        pod["status"].to_string().contains("CreateContainerError")
    });
    assert!(blocked_pod["status"].to_string().contains("later"), "{}", blocked_pod["status"]);

    ns.bind("pod/other", "later");
    ns.wait_for_description("pod/other", "which does not exist");
    assert_eq!(ns.exec("other", ID), Verdict::Ran);

    ns.apply(&build_policy("later", "protect", &[SLEEP]));
    assert_eq!(ns.exec(&ns.wait_for_pod("held"), ID), Verdict::Blocked);
    assert_eq!(ns.exec("other", ID), Verdict::Blocked);
}

#[test]
#[ignore = "needs a cluster"]
fn unlisted_container_is_blocked_unless_policy_allows_it() {
    let ns = Namespace::new("unlisted", Node::Host);
    ns.apply(&build_policy("web", "protect", &[SLEEP, "/usr/bin/absent"]));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "web", build_sleep_pod_spec()), "web"));
    ns.wait_for_pod("web");
    let policy = ns.wait_for_condition("wp/web", "EntriesFound", "False");
    assert_eq!(policy["status"]["missingEntries"], json!({APP: ["/usr/bin/absent"]}));

    let debug = |name: &str| {
        ns.kubectl(&format!("debug web --profile=general -c {name} --image={BUSYBOX} -- {ID}"))
            .expect_success();
        let get_exit_code = |pod: &serde_json::Value| {
            let mut statuses = pod["status"]["ephemeralContainerStatuses"].as_array()?.iter();
            statuses.find(|status| status["name"] == name)?["state"]["terminated"]["exitCode"]
                .as_u64()
        };
        get_exit_code(&ns.wait_for_object("pod/web", |pod| get_exit_code(pod).is_some()))
    };
    assert_eq!(debug("denied"), Some(137));
    ns.patch("wp/web", json!({"spec": {"unlistedContainers": "allow"}}));
    ns.wait_until_enforced("web", 1);
    assert_eq!(debug("allowed"), Some(0));
    assert_eq!(ns.exec("web", ID), Verdict::Blocked);
}

#[test]
#[ignore = "needs a cluster"]
fn protected_workload_changes_executable_paths_without_restart() {
    let ns = Namespace::new("upgrade", Node::Host);
    let (old, new) = ([SLEEP, "infinity"], ["/usr/bin/tail", "-f", "/dev/null"]);
    let deploy = |command: &[&str]| {
        ns.apply(&with_policy_label(
            ns.build_workload("Deployment", "web", build_pod_spec(command)),
            "web",
        ));
        ns.kubectl("rollout status --timeout=2m deployment/web").expect_success();
        ns.wait_for_pod("web")
    };
    ns.apply(&build_policy("web", "protect", &[SLEEP]));
    deploy(&old);

    // The policy is not edited, as under GitOps. The tuning records what the new version executes.
    ns.wait_for_object("wpt/web", |_| true);
    ns.patch("wpt/web", json!({"spec": {"monitorUntil": "2200-01-01T00:00:00Z"}}));
    ns.wait_for_object("wp/web", |policy| policy["status"]["mode"] == "monitor");
    let pod = &deploy(&new);
    let violations = ns.wait_for_violations("web", 1);
    assert_eq!(violations["containerViolations"][APP][new[0]]["count"], 1);
    let stored_policy = ns.get("wp/web").unwrap();
    assert_eq!(stored_policy["metadata"]["generation"], 1);

    ns.apply(&build_policy("web", "protect", &[new[0]]));
    ns.patch("wpt/web", json!({"spec": {"monitorUntil": null}}));
    ns.wait_for_verdict(pod, APP, "sleep 0", Verdict::Blocked);
    assert_eq!(ns.exec(pod, "tail /dev/null"), Verdict::Ran);
    assert_eq!(
        ns.list_pods("web").unwrap()[0]["status"]["containerStatuses"][0]["restartCount"],
        0
    );
}
