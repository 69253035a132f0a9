//! Files that have no path, or that appear at an allowed path through a mount or chroot.

use palisade_agent::engine::EnforcementConfig::Learn;
use palisade_agent::engine::Reason::{Deleted, Memfd, NotListed, OtherView, Unreadable};

use crate::harness::{Case, Container, Node, Spec, build_protect_config, run_denial_cases};

/// Runs the file open as descriptor 3: by `execveat` with `fd`, and by its path in /proc otherwise.
const OPEN_FILE_SETUP: &str = r#"cat >open-file.py <<'END'
import os, sys
if "memfd" in sys.argv:
    os.write(os.memfd_create("tool", 0), open("tool", "rb").read())
os.execve(3 if "fd" in sys.argv else "/proc/self/fd/3", ["tool", "ran"], {})
END"#;

/// Creates a minimal root in which `echo` can start, with a copy of `other` at the allowed path.
const CHROOT_SETUP: &str = "mkdir -p jail@ jail/usr; cp other jail@/tool; ln -s usr/lib jail/lib; ln -s usr/lib64 jail/lib64";

#[test]
#[ignore = "needs root"]
fn denies_memfd_and_deleted_file() {
    let by_descriptor = Case { control: "python3 -S /open-file.py fd 3<tool", ..Case::DEFAULT };

    let mutable =
        Case { entries: &["mutable @/tool", "mutable @/made"], reason: Deleted, ..by_descriptor };
    let cases = [
        Case {
            name: "a memfd",
            attack: "python3 -S /open-file.py memfd",
            reason: Memfd,
            ..Case::DEFAULT
        },
        Case {
            name: "a memfd by execveat",
            attack: "python3 -S /open-file.py memfd fd",
            reason: Memfd,
            ..by_descriptor
        },
        Case {
            name: "a deleted file",
            control: "/proc/self/fd/3 ran 3<tool",
            attack: "cp other made; exec 3<made; rm made; /proc/self/fd/3 ran",
            ..mutable
        },
        Case {
            name: "a deleted file by execveat",
            attack: "cp other made; exec 3<made; rm made; python3 -S /open-file.py fd",
            ..mutable
        },
    ];
    run_denial_cases(&cases, "/cases", Spec { setup: OPEN_FILE_SETUP.into(), ..Spec::default() });
}

#[test]
#[ignore = "needs root"]
fn denies_exec_through_bind_mount_or_chroot() {
    let aliased = Case { reason: OtherView, ..Case::DEFAULT };
    let cases = [
        Case {
            name: "a chroot",
            setup: CHROOT_SETUP,
            control: "chroot / @/tool ran",
            attack: "unshare -m bash -c 'mount --bind /usr jail/usr; chroot jail @/tool ran'",
            ..aliased
        },
        Case {
            name: "a bind mount",
            control: "unshare -m @/tool ran",
            attack: "unshare -m bash -c 'mount --bind other tool; @/tool ran'",
            ..aliased
        },
        Case {
            name: "a bind mount in a user namespace",
            control: "unshare -Um @/tool ran",
            attack: "unshare -U --keep-caps -m bash -c 'mount --bind other tool; @/tool ran'",
            ..aliased
        },
        Case {
            name: "a new filesystem over a mutable prefix",
            entries: &["mutable @/"],
            attack: "unshare -m bash -c 'mount -t tmpfs none @; cp /usr/bin/echo @/tool; @/tool ran'",
            ..aliased
        },
    ];
    run_denial_cases(&cases, "/cases", Spec::default());
}

#[test]
#[ignore = "needs root"]
fn denies_exec_through_other_container_root() {
    let other_container = Container::start(Node::get_shared(), &Spec::default(), Learn);
    let spec = Spec { pid_namespace_of: Some(other_container.pid), ..Spec::default() };
    let mut container = Container::start(
        Node::get_shared(),
        &spec,
        build_protect_config(&["/bin/bash", "/usr/bin/true", "/usr/sbin/chroot"]),
    );
    container.assert_runs("/proc/self/root/usr/bin/true");
    container.assert_blocks("/proc/1/root/usr/bin/true", OtherView);
    container.assert_blocks("chroot /proc/1/root /usr/bin/true", OtherView);
}

#[test]
#[ignore = "needs root"]
fn denies_path_beyond_limits() {
    let cases = [
        Case {
            name: "too deep",
            setup: "for n in 40 60; do d=$(printf 'd/%.0s' $(seq $n)); mkdir -p $d; cp tool $d; done",
            entries: &["prefix @"],
            control: "$(printf 'd/%.0s' {1..40})tool ran",
            attack: "$(printf 'd/%.0s' {1..60})tool ran",
            reason: Unreadable,
            ..Case::DEFAULT
        },
        Case {
            name: "too long",
            setup: "d=$(printf '%0255d/' 1 2 3 4 5 6); for top in in out; do mkdir -p $top/$d; cp tool $top/$d; done",
            entries: &["prefix @/in"],
            control: "in/$(printf '%0255d/' {1..6})tool ran",
            attack: "out/$(printf '%0255d/' {1..6})tool ran",
            reason: Unreadable,
            ..Case::DEFAULT
        },
        Case {
            name: "a name that differs only in its last byte",
            setup: "cp tool a-name-that-is-too-long-to-be-kept-in-the-dentry-1; cp tool a-name-that-is-too-long-to-be-kept-in-the-dentry-2",
            entries: &["@/a-name-that-is-too-long-to-be-kept-in-the-dentry-1"],
            control: "./a-name-*-1 ran",
            attack: "./a-name-*-2 ran",
            reason: NotListed,
            ..Case::DEFAULT
        },
    ];
    run_denial_cases(&cases, "/cases", Spec::default());
}
