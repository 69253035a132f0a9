//! Table-driven denial tests. Each case has a control command that must be allowed.

use palisade_agent::engine::Reason;

use super::{Container, Node, Spec, build_monitor_config, build_protect_config};

/// The programs that the cases use for their setup.
const TOOLS: [&str; 11] = [
    "/bin/bash",
    "/usr/bin/chown",
    "/usr/bin/cp",
    "/usr/bin/ln",
    "/usr/bin/mkdir",
    "/usr/bin/mount",
    "/usr/bin/mv",
    "/usr/bin/python3",
    "/usr/bin/rm",
    "/usr/bin/unshare",
    "/usr/sbin/chroot",
];

/// Each case has its own directory, where its commands run and which replaces `@`. It initially
/// contains `tool` and `other`, two copies of `echo`. A command has run if it printed `ran`.
#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    /// Runs on the host, before the container starts.
    pub setup: &'static str,
    pub entries: &'static [&'static str],
    pub control: &'static str,
    /// Runs in the container after the control command, and must cause no violation.
    pub tamper: &'static str,
    pub attack: &'static str,
    pub reason: Reason,
}

impl Case {
    pub const DEFAULT: Self = Self {
        name: "",
        setup: ":",
        entries: &["@/tool"],
        control: "@/tool ran",
        tamper: ":",
        attack: "@/tool ran",
        reason: Reason::NotListed,
    };
}

/// Runs the cases in one container, in directories below `base_directory`.
pub fn run_denial_cases(cases: &[Case], base_directory: &str, spec: Spec) {
    run_cases(Node::get_shared(), cases, base_directory, spec, 1, |_| {});
}

/// As [`run_denial_cases`], with a new agent between the tampering and the attacks. Each entry is
/// listed twice, as when a policy and its tuning both have it.
pub fn run_denial_cases_across_restart(cases: &[Case], base_directory: &str, spec: Spec) {
    run_cases(&Node::new(), cases, base_directory, spec, 2, |node| {
        node.kill_agent();
        node.start_agent();
    });
}

fn run_cases(
    node: &Node,
    cases: &[Case],
    base_directory: &str,
    mut spec: Spec,
    copy_count: usize,
    before_attack: impl Fn(&Node),
) {
    let directories: Vec<_> =
        (0..cases.len()).map(|index| format!("{base_directory}/{index}")).collect();
    let cases = || cases.iter().zip(&directories);
    let mut entries = TOOLS.map(String::from).to_vec();
    for (case, directory) in cases() {
        let setup = case.setup.replace('@', directory);
        spec.setup += &format!(
            "\nmkdir -p .{directory}; (cd .{directory}; cp $ROOTFS/debian/usr/bin/echo tool; cp tool other; {setup})"
        );
        entries.extend(
            case.entries.repeat(copy_count).iter().map(|entry| entry.replace('@', directory)),
        );
    }
    let mut container = Container::start(node, &spec, build_protect_config(&entries));
    let mut failures = Vec::new();
    let mut check_step = |container: &mut Container,
                          step: &str,
                          get_command: fn(&Case) -> &str,
                          expects_run: Option<bool>,
                          expects_violation: bool| {
        for (case, directory) in cases() {
            let result = container
                .run(&format!("cd {directory}; {}", get_command(case).replace('@', directory)));
            let reasons: Vec<_> =
                container.take_violations().iter().map(|violation| violation.reason).collect();
            let as_expected = expects_run
                .map_or(result.status == 0, |expects_run| result.did_run() == expects_run);
            if !as_expected || reasons.first() != expects_violation.then_some(&case.reason) {
                failures.push(format!("{}, {step}: {result:?} {reasons:?}", case.name));
            }
        }
    };
    check_step(&mut container, "the control", |case| case.control, Some(true), false);
    check_step(&mut container, "the tampering", |case| case.tamper, None, false);
    before_attack(node);
    check_step(&mut container, "the attack", |case| case.attack, Some(false), true);
    // Running in monitor mode shows that only the policy denied it. A policy edit must not clear
    // the violation.
    entries.push("/usr/bin/true".into());
    container.set_policy(build_monitor_config(&entries));
    check_step(&mut container, "the attack in monitor mode", |case| case.attack, Some(true), true);
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
