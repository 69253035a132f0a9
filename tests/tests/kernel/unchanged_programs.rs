//! Allowed programs whose timestamps or directories change while their content does not.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use anyhow::ensure;
use palisade_agent::engine::Reason::{Drifted, Moved};
use palisade_tests::wait_until;

use crate::harness::{Container, Node, Spec, build_protect_config};

/// Rewrites one padding byte of the ELF header of the file `$1`, and restores its mtime.
const REWRITE: &str = r#"touch -r "$1" "$1.times"; printf '\1' | dd of="$1" bs=1 seek=9 conv=notrunc status=none; touch -r "$1.times" "$1""#;

/// Makes the system calls of kubelet's `fsGroup` pass over `path`.
fn apply_fs_group(path: &Path) {
    let metadata = fs::symlink_metadata(path).unwrap();
    lchown(path, None, Some(2000)).unwrap();
    if metadata.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            apply_fs_group(&entry.unwrap().path());
        }
    }
    if !metadata.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(metadata.mode() | 0o660)).unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn fs_group_pass_blocks_no_unchanged_program_and_hides_no_change() {
    let setup = "cd data; mkdir -p bin/deep; ln -s linked link
        for name in tool linked bin/deep/tool unlisted before after node peer; do
            cp $ROOTFS/debian/usr/bin/echo $name
        done";
    let mut entries = vec!["/bin/bash", "/usr/bin/touch", "/usr/bin/dd", "/usr/bin/mv"];
    entries.extend(["/data/tool", "prefix /data/bin"]);
    entries.extend(["/data/before", "/data/after", "/data/node", "/data/peer"]);
    let (node, spec) = (Node::new(), Spec { setup: setup.into(), ..Spec::default() });
    let mut container = Container::start(&node, &spec, build_protect_config(&entries));
    let volume = container.get_layer_path("data");
    let rewrite_outside = |unshare_options: &[&str], name: &str| {
        let mut command = Command::new("unshare");
        command.args(unshare_options).args(["sh", "-ec", REWRITE, "sh"]).arg(volume.join(name));
        assert!(command.status().unwrap().success());
    };

    container.assert_runs(&format!("set -e /data/before; {REWRITE}"));
    rewrite_outside(&[], "node");
    let is_done = AtomicBool::new(false);
    let result = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                apply_fs_group(&volume);
                thread::sleep(Duration::from_millis(5));
            }
        });
        let result = container.run("for _ in {1..30}; do /data/tool || exit; done");
        is_done.store(true, Ordering::Relaxed);
        result
    });
    assert_eq!(result.status, 0, "{result:?} {:?}", container.take_violations());

    node.kill_agent();
    apply_fs_group(&volume);
    let run_unchanged = "/data/tool && /data/bin/deep/tool && /data/after && /data/peer";
    assert_eq!(container.run(run_unchanged).status, 0);
    node.start_agent();
    entries.push("/data/link");
    container.set_policy(build_protect_config(&entries));
    container.assert_runs(&format!("{run_unchanged} && /data/link"));

    container.assert_runs(&format!("set -e /data/after; {REWRITE}; mv /data/unlisted /data/bin"));
    // Another pod is in a PID namespace of its own, and need not be tracked.
    rewrite_outside(&["--pid", "--fork"], "peer");
    for _ in 0..2 {
        for name in ["before", "after", "node", "peer", "bin/unlisted"] {
            container.assert_blocks(&format!("/data/{name}"), Drifted);
        }
        apply_fs_group(&volume);
    }
}

/// Starts a container whose prefix `/data/app` has `directory_count` directories, and a program that
/// is deeper than all of them.
fn start_with_directories(directory_count: usize) -> Container<'static> {
    let setup = format!(
        "cd data; mkdir -p app/lib/deep/bin outside; seq -f app/%g {directory_count} | xargs mkdir
         for directory in app/lib/deep/bin outside; do
             cp $ROOTFS/debian/usr/bin/echo $directory/tool
         done"
    );
    let config = build_protect_config(&["/bin/bash", "/usr/bin/mv", "prefix /data/app"]);
    Container::start(Node::get_shared(), &Spec { setup, ..Spec::default() }, config)
}

fn check_log_files_block_no_program(mut container: Container) {
    wait_until("the directory scan", || {
        container.node.tick();
        let is_scanning = container.node.with_engine(|engine| engine.is_scanning(&container.id));
        ensure!(!is_scanning, "the scan is still running");
        Ok(())
    });
    container.assert_runs("cd /data/app; for path in . lib lib/deep{,/bin}; do : >$path/log; done");
    container.assert_runs("/data/app/lib/deep/bin/tool");
    container.assert_runs("mv /data/outside /data/app; : >/data/app/outside/log");
    container.assert_blocks("/data/app/outside/tool", Moved);
    let entry_count =
        container.node.with_engine(|engine| engine.get_container_entry_count(&container.id));
    assert!(entry_count < 300, "the container has {entry_count} entries");
}

#[test]
#[ignore = "needs root"]
fn log_files_block_no_program_below_prefix_with_many_directories() {
    check_log_files_block_no_program(start_with_directories(1000));
}

/// The scan of this many directories takes longer than a container's start waits for.
#[test]
#[ignore = "needs root"]
fn long_background_scan_records_directories() {
    check_log_files_block_no_program(start_with_directories(30_000));
}

/// Runs a test of allowed and renamed directories in a mount namespace whose BTF does not describe
/// overlayfs. The agent sees the same if the module is loaded after it starts.
#[test]
#[ignore = "needs root"]
fn checks_prefix_without_overlay_btf() {
    let (mut btf, name) = (fs::read("/sys/kernel/btf/vmlinux").unwrap(), c"ovl_inode");
    let pattern = [&[0], name.to_bytes_with_nul()].concat();
    if !Path::new("/sys/kernel/btf/overlay").exists() {
        // Overlayfs is built in, unless the kernel has no BTF for modules.
        if let Some(index) = btf.windows(pattern.len()).rposition(|window| window == pattern) {
            btf[index + 1] = b'_';
        }
    }
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("vmlinux"), btf).unwrap();
    let output = Command::new("unshare")
        .args(["--mount", "sh", "-ec", r#"mount --bind "$0" /sys/kernel/btf; exec "$@""#])
        .args([directory.path(), &env::current_exe().unwrap()])
        .args(["--ignored", "--exact", "drift::denies_file_in_renamed_image_directory"])
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(stdout.contains("test result: ok. 1 passed"), "{stdout}");
}
