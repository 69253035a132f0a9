//! Tests of the gate component. Every policy here matches only the namespaces of its own test.

mod access;
mod callers;
mod calls;
mod examples;
mod faults;
pub mod outages;
mod plugin;
mod pruning;
mod readiness;
mod registration;
mod reports;
mod tokens;
mod validation;
mod verdicts;

use std::path::Path;

use palisade_tests::{
    CertificateAuthority, CommandBuilder, CommandOutput, Namespace, gate::Service,
    manifest::build_config_map,
};
use serde_json::{Value, json};

fn start_service(ca: CertificateAuthority) -> Service {
    Service::start(Path::new(env!("CARGO_BIN_EXE_gate-service")), ca)
}

fn dry_run(ns: &Namespace, object: &Value) -> CommandBuilder {
    ns.kubectl("create --dry-run=server -f -").input(object)
}

/// Builds a request that triggers `rule`, which `build_echo_rule` built.
fn trigger_rule(ns: &Namespace, rule: &str) -> CommandBuilder {
    dry_run(ns, &build_config_map(rule, json!({})))
}

/// Runs `command` and parses the call result that an echo rule put in its denial message.
#[track_caller]
fn get_echoed_reply(mut command: CommandBuilder) -> Value {
    let CommandOutput { stderr, .. } = command.output();
    let json = stderr.split_once("<<").and_then(|(_, rest)| rest.rsplit_once(">>"));
    let Some((json, _)) = json else { panic!("the message has no call result: {stderr}") };
    serde_json::from_str::<Value>(json).unwrap()[0].take()
}

/// Merges `changes` into `value` recursively.
fn merge_json(mut value: Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else { return changes };
    for (key, member) in changes {
        value[&key] = merge_json(value[&key].take(), member);
    }
    value
}

/// Repeats a request until it is denied with `expected`. Use this after a change that no status
/// condition reports, such as one to namespace labels or RBAC.
#[track_caller]
fn wait_for_denial(build_request: impl Fn() -> CommandBuilder, expected: &str) {
    palisade_tests::wait_until(&format!("a denial with {expected:?}"), || {
        let output = build_request().output();
        anyhow::ensure!(output.code != Some(0) && output.stderr.contains(expected), "{output:?}");
        Ok(())
    });
}

/// Waits until the `Ready` condition of `policy` has `reason`, and returns its message.
#[track_caller]
fn wait_for_ready_reason(ns: &Namespace, policy: &Value, reason: &str) -> String {
    let name = format!("cpol/{}", policy["metadata"]["name"].as_str().unwrap());
    let stored = palisade_tests::audit::wait_for_reason(ns, &name, reason);
    palisade_tests::get_condition(&stored, "Ready")["message"].as_str().unwrap().to_owned()
}

/// Returns the path that the API server sends reviews to.
fn get_review_path() -> String {
    let paths = palisade_tests::kubectl(
        "get validatingwebhookconfiguration palisade-gate -o jsonpath={..path}",
    )
    .expect_success();
    paths.split(' ').find(|path| path.starts_with("/review/")).unwrap().to_owned()
}
