//! Drift on volumes, across container restarts and kubelet's own changes.

use std::fs;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use palisade_tests::{Namespace, Node, Verdict, get_cluster_directory, manifest::*, wait_until};
use serde_json::{Value, json};

#[test]
#[ignore = "needs a cluster"]
fn file_modified_in_empty_dir_stays_drifted_after_restart() {
    let ns = Namespace::new("restart-drift", Node::Host);
    let (unmodified, replaced) = ("/tools/id", "/tools/uname");
    let mut policy =
        build_policy("web", "protect", &["/bin/sh", "/usr/bin/cp", SLEEP, unmodified, replaced]);
    policy["spec"]["rulesByContainer"]["install"] = json!({"rules": build_rules(&["/usr/bin/cp"])});
    ns.apply(&policy);
    let mut pod = build_pod_spec(&["sh", "-c", "until [ -e /tmp/end ]; do sleep 0.2; done"]);
    pod["initContainers"] =
        json!([build_container("install", DEBIAN, &["cp", ID, UNAME, "/tools"])]);
    add_tools_volume(&mut pod, json!({"emptyDir": {}}));
    ns.apply(&with_policy_label(ns.build_workload("Pod", "web", pod), "web"));
    let pod = &ns.wait_for_pod("web");
    let get_verdicts = || (ns.exec(pod, unmodified), ns.exec(pod, replaced));
    assert_eq!(get_verdicts(), (Verdict::Ran, Verdict::Ran));

    assert_eq!(ns.exec(pod, &format!("cp {DATE} {replaced}")), Verdict::Ran);
    // The result is ignored, because the container may exit before the command does.
    ns.kubectl("exec web -c app -- cp /dev/null /tmp/end").output();
    ns.wait_for_object("pod/web", |pod| {
        let status = &pod["status"]["containerStatuses"][0];
        status["restartCount"] == 1 && status["ready"] == true
    });
    assert_eq!(get_verdicts(), (Verdict::Ran, Verdict::Blocked));
    let violations = ns.wait_for_violations("web", 1);
    assert_eq!(violations["containerViolations"][APP][replaced]["reason"], "drifted");
}

/// Mounts the volume `tools` in every container of `pod`.
fn add_tools_volume(pod: &mut Value, mut volume: Value) {
    for list in ["containers", "initContainers"] {
        if let Some(containers) = pod.get_mut(list) {
            containers[0]["volumeMounts"] = json!([{"name": "tools", "mountPath": "/tools"}]);
        }
    }
    volume["name"] = "tools".into();
    pod["volumes"] = json!([volume]);
}

/// Applies the policy `web` and the pod `web`, whose init container runs the shell command `install`.
/// The main container exits when `/tmp/end` exists.
fn start_pod(ns: &Namespace, install: &str, volume: Value, allowed: &[&str]) {
    let tools = ["/bin/sh", "/usr/bin/cp", "/usr/bin/ln", "/usr/bin/touch", SLEEP];
    let mut policy = build_policy("web", "protect", &[&tools, allowed].concat());
    policy["spec"]["rulesByContainer"]["install"] = json!({"rules": build_rules(&tools)});
    ns.apply(&policy);
    let mut pod = build_pod_spec(&["sh", "-c", "until [ -e /tmp/end ]; do sleep 0.2; done"]);
    pod["initContainers"] = json!([build_container("install", DEBIAN, &["sh", "-ec", install])]);
    pod["securityContext"] = json!({"fsGroup": 2000});
    add_tools_volume(&mut pod, volume);
    ns.apply(&with_policy_label(ns.build_workload("Pod", "web", pod), "web"));
    ns.wait_for_pod("web");
}

/// Replaces the content of `path` in `pod`, and restores its mtime.
fn rewrite_file(ns: &Namespace, pod: &str, path: &str) {
    let script =
        format!("touch -r {path} /tmp/times; cp {DATE} {path}; touch -r /tmp/times {path}");
    ns.kubectl(&format!("exec {pod} -c {APP} -- sh -ec")).arg(script).expect_success();
}

fn get_container_id(pod: &Value, status_list: &str) -> String {
    let id = pod["status"][status_list][0]["containerID"].as_str().unwrap_or_default();
    id.trim_start_matches("containerd://").to_owned()
}

/// Calls `stop` with the pod `web`, and waits until its main container has been replaced.
fn restart_container(ns: &Namespace, stop: impl FnOnce(&Value)) {
    let old_pod = ns.get("pod/web").unwrap();
    stop(&old_pod);
    ns.wait_for_object("pod/web", |pod| {
        get_container_id(pod, "containerStatuses")
            != get_container_id(&old_pod, "containerStatuses")
            && pod["status"]["containerStatuses"][0]["ready"] == true
    });
}

/// Creates a local PersistentVolume for the node's `path` and a claim on it. Returns the pod's volume.
fn create_local_volume(ns: &mut Namespace, name: &str, path: &str) -> Value {
    let volume_name = format!("{}-{name}", ns.name);
    let node =
        json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [ns.node.name()]});
    ns.apply_cluster_wide(&json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume_name},
        "spec": {
            "capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": path},
            "claimRef": {"namespace": ns.name, "name": name},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
        },
    }));
    ns.apply(&json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name},
        "spec": {
            "accessModes": ["ReadWriteOnce"], "storageClassName": "", "volumeName": volume_name,
            "resources": {"requests": {"storage": "1Mi"}},
        },
    }));
    json!({"persistentVolumeClaim": {"claimName": name}})
}

#[test]
#[ignore = "needs a cluster"]
fn fs_group_pass_for_second_pod_blocks_only_rewritten_files() {
    let mut ns = Namespace::new("fs-group", Node::Host);
    let directory = format!("/var/lib/{}", ns.name);
    Node::Host.command("mkdir -p").arg(format!("{directory}/bin")).expect_success();
    let programs = ["/tools/bin/id", "/tools/bin/link", "/tools/bin/before", "/tools/bin/after"];
    let install = format!(
        "cd /tools/bin; for name in id linked before after; do cp {ID} $name; done; ln -s linked link"
    );
    let volume = create_local_volume(&mut ns, "all", &directory);
    start_pod(&ns, &install, volume, &programs);
    let get_verdicts = |ns: &Namespace| programs.map(|program| ns.exec("web", program));
    assert_eq!(get_verdicts(&ns), [Verdict::Ran; 4]);
    rewrite_file(&ns, "web", "/tools/bin/before");

    // Kubelet skips the pass for a local volume that is already mounted, but not for a subdirectory.
    let read_ctime =
        || Node::Host.command("stat -c %z").arg(format!("{directory}/bin/id")).expect_success();
    let old_ctime = read_ctime();
    let mut peer = build_sleep_pod_spec();
    peer["securityContext"] = json!({"fsGroup": 2000});
    add_tools_volume(&mut peer, create_local_volume(&mut ns, "bin", &format!("{directory}/bin")));
    ns.apply(&ns.build_workload("Pod", "peer", peer));
    ns.wait_for_pod("peer");
    assert_ne!(read_ctime(), old_ctime, "kubelet made no fsGroup pass");
    assert_eq!(get_verdicts(&ns), [Verdict::Ran, Verdict::Ran, Verdict::Blocked, Verdict::Ran]);

    rewrite_file(&ns, "peer", "/tools/after");
    // The result is ignored, because the container may exit before the command does.
    restart_container(&ns, |_| drop(ns.kubectl("exec web -c app -- touch /tmp/end").output()));
    assert_eq!(get_verdicts(&ns), [Verdict::Ran, Verdict::Ran, Verdict::Blocked, Verdict::Blocked]);
}

/// Calls the CRI method `RemoveContainer` of the test cluster's containerd.
async fn remove_container(id: &str) -> Result<()> {
    let init_pid = fs::read_to_string(get_cluster_directory().join("init.pid"))?;
    let path = format!("/proc/{}/root/run/containerd/containerd.sock", init_pid.trim());
    let socket = TokioIo::new(tokio::net::UnixStream::connect(path).await?);
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await?;
    tokio::spawn(connection);
    // A gRPC frame, whose message has the ID as its field 1.
    let id_len = u8::try_from(id.len())?;
    let frame = [&[0, 0, 0, 0, id_len + 2, 0x0a, id_len], id.as_bytes()].concat();
    let request =
        hyper::Request::post("http://localhost/runtime.v1.RuntimeService/RemoveContainer")
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(Full::new(Bytes::from(frame)))?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = body.collect().await?;
    let trailers = body.trailers().unwrap_or(&head.headers);
    let status = trailers.get("grpc-status").context("the response has no grpc-status")?;
    ensure!(status == "0", "RemoveContainer failed: {trailers:?}");
    Ok(())
}

/// `RestartAllContainers` needs Kubernetes 1.35. It removes a pod's containers and keeps the sandbox,
/// which this test does itself.
#[test]
#[ignore = "needs a cluster"]
fn init_container_rerun_allows_only_files_that_it_rewrites() {
    let ns = Namespace::new("init-rerun", Node::Host);
    let programs = ["/tools/always", "/tools/link", "/tools/once", "/tools/rewritten"];
    let install = format!(
        "cd /tools; cp {ID} always; ln -sf always link; echo run >>runs
         for name in once rewritten; do [ -e $name ] || cp {ID} $name; done"
    );
    start_pod(&ns, &install, json!({"emptyDir": {}}), &programs);
    let get_verdicts = || programs.map(|program| ns.exec("web", program));
    assert_eq!(get_verdicts(), [Verdict::Ran; 4]);
    rewrite_file(&ns, "web", "/tools/rewritten");

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // Kubelet restarts only the main container if it sees that container between its stop and its
    // removal.
    wait_until("the init container to run again", || {
        restart_container(&ns, |pod| {
            for status_list in ["initContainerStatuses", "containerStatuses"] {
                let id = get_container_id(pod, status_list);
                runtime.block_on(remove_container(&id)).unwrap();
            }
        });
        let runs = ns.kubectl("exec web -c app -- cp /tools/runs /dev/stdout").try_run()?;
        ensure!(runs.lines().count() > 1, "the init container has run only once");
        Ok(())
    });
    assert_eq!(get_verdicts(), [Verdict::Ran, Verdict::Ran, Verdict::Ran, Verdict::Blocked]);
}
