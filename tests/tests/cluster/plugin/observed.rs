//! What `allow --observed` and `protect` report across monitor windows.

use palisade_tests::{Namespace, Node, Verdict, manifest::*};

use super::{assert_contains_all, kubectl_palisade};

const BLOCKED: &str = "/usr/bin/bash";
const BLOCKED_THEN_RAN: &str = ID;
const RAN_IN_FIRST_WINDOW: &str = DATE;
const RAN_IN_BOTH_WINDOWS: &str = UNAME;
const RAN_THEN_BLOCKED: &str = "/usr/bin/nproc";

/// The lines of `output` that start with `prefix`, cut before their first timestamp.
fn filter_lines<'a>(output: &'a str, prefix: &str) -> Vec<&'a str> {
    let lines = output.lines().filter_map(|line| line.strip_prefix(prefix));
    let mut lines: Vec<_> = lines.filter_map(|line| line.split(", last at 2").next()).collect();
    lines.sort_unstable();
    lines
}

#[test]
#[ignore = "needs a cluster"]
fn allow_observed_offers_only_programs_that_ran_in_latest_window() {
    let ns = Namespace::new("observed", Node::Host);
    ns.apply(&build_policy("web", "protect", &[SLEEP]));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "web", build_sleep_pod_spec()), "web"));
    ns.wait_for_pod("web");
    let mut violation_count = 0;
    let mut run_programs = |programs: &[&str], expected: Verdict| {
        for program in programs {
            assert_eq!(ns.exec("web", program), expected, "{program}");
            violation_count += 1;
        }
        ns.wait_for_violations("web", violation_count);
    };

    // If no program ran in the window, `allow` offers nothing and `protect` does not prompt.
    run_programs(&[BLOCKED, BLOCKED_THEN_RAN], Verdict::Blocked);
    kubectl_palisade(&ns, "monitor web --for 30m").expect_success();
    let output = kubectl_palisade(&ns, "allow web --observed --to tuning --yes").output();
    assert_eq!((output.code, &*output.stdout), (Some(0), "workloadpolicy/web unchanged"));
    assert_contains_all(
        &output.stderr,
        &["/usr/bin/bash in container app: it was blocked", "web PATH"],
    );
    assert_eq!(
        kubectl_palisade(&ns, "protect web").expect_success(),
        "workloadpolicy/web protects 1 pod"
    );

    kubectl_palisade(&ns, "monitor web --for 30m").expect_success();
    run_programs(&[RAN_IN_FIRST_WINDOW, RAN_IN_BOTH_WINDOWS], Verdict::Ran);
    kubectl_palisade(&ns, "protect web --yes").expect_success();

    kubectl_palisade(&ns, "monitor web --for 30m").expect_success();
    run_programs(&[RAN_IN_BOTH_WINDOWS, BLOCKED_THEN_RAN, RAN_THEN_BLOCKED], Verdict::Ran);
    // Extending the window keeps its counts.
    kubectl_palisade(&ns, "monitor web --for 1h").expect_success();
    run_programs(&[RAN_IN_BOTH_WINDOWS], Verdict::Ran);
    assert_eq!(
        filter_lines(&kubectl_palisade(&ns, "protect web --yes").expect_success(), "  app: "),
        [
            "/usr/bin/id (not-listed; ran 1 time",
            "/usr/bin/nproc (not-listed; ran 1 time",
            "/usr/bin/uname (not-listed; ran 2 times",
        ]
    );
    run_programs(&[RAN_THEN_BLOCKED], Verdict::Blocked);

    let table = kubectl_palisade(&ns, "violations web").expect_success();
    for (program, action) in [
        (BLOCKED, " blocked "),
        (BLOCKED_THEN_RAN, " blocked,ran "),
        (RAN_IN_BOTH_WINDOWS, " ran "),
        (RAN_THEN_BLOCKED, " ran,blocked "),
    ] {
        assert_contains_all(table.lines().find(|row| row.ends_with(program)).unwrap(), &[action]);
    }

    let output = kubectl_palisade(&ns, "allow web --observed --yes").output();
    assert_eq!(
        filter_lines(&output.stdout, "+ "),
        ["/usr/bin/id  (ran 1 time", "/usr/bin/uname  (ran 2 times"]
    );
    assert_eq!(output.stdout.matches("BLOCKED earlier").count(), 1, "{output:?}");
    assert_contains_all(&output.stderr, &["before the latest monitor window"]);
    let exported = kubectl_palisade(&ns, "export policy web").expect_success();
    for (program, expected) in [
        (BLOCKED, Verdict::Blocked),
        (BLOCKED_THEN_RAN, Verdict::Ran),
        (RAN_IN_FIRST_WINDOW, Verdict::Blocked),
        (RAN_IN_BOTH_WINDOWS, Verdict::Ran),
        (RAN_THEN_BLOCKED, Verdict::Blocked),
    ] {
        assert_eq!(ns.exec("web", program), expected, "{program}");
        assert_eq!(exported.contains(program), expected == Verdict::Ran, "{program}: {exported}");
    }

    kubectl_palisade(&ns, "allow web").arg(BLOCKED).expect_success();
    assert_eq!(ns.exec("web", BLOCKED), Verdict::Ran);
}
