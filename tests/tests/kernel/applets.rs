//! Multi-call binaries. In each case `echo` is allowed and `printf` is not.

use palisade_agent::engine::Reason::Applet;

use crate::harness::{Case, Container, Node, Spec, build_protect_config, run_denial_cases};

const BY_SYMLINK: Case = Case {
    setup: "cp $ROOTFS/busybox/usr/bin/busybox .; for a in echo printf; do ln -s busybox $a; done",
    entries: &["@/echo"],
    control: "@/echo ran",
    attack: r"@/printf 'ran\n'",
    reason: Applet,
    ..Case::DEFAULT
};
const BY_HARD_LINK: Case = Case {
    setup: "cp $ROOTFS/busybox/usr/bin/busybox .; for a in echo printf; do ln busybox $a; done",
    ..BY_SYMLINK
};
const COREUTILS: Case = Case {
    setup: "cp $ROOTFS/coreutils/usr/bin/coreutils .; for a in echo printf; do ln -s coreutils $a; done",
    ..BY_SYMLINK
};

#[test]
#[ignore = "needs root"]
fn denies_unlisted_applet_of_allowed_binary() {
    let forged = r"exec -a printf @/echo 'ran\n'";
    let cases = [
        Case { name: "by symlink", ..BY_SYMLINK },
        Case { name: "by symlink, with a forged argv[0]", attack: forged, ..BY_SYMLINK },
        Case {
            name: "by symlink, with the allowed applet in argv[0]",
            attack: "exec -a echo @/printf ran",
            ..BY_SYMLINK
        },
        Case {
            name: "through the binary's own name",
            attack: r"@/busybox printf 'ran\n'",
            ..BY_SYMLINK
        },
        Case {
            name: "with the binary's name in argv[0]",
            attack: r"exec -a busybox @/echo printf 'ran\n'",
            ..BY_SYMLINK
        },
        Case {
            name: "through a new link",
            tamper: "mkdir x; ln -s ../busybox x/printf",
            attack: r"x/printf 'ran\n'",
            ..BY_SYMLINK
        },
        Case {
            name: "with an oversized argv[0]",
            attack: r"exec -a $(printf 'echo/%.0s' {1..60})printf @/echo 'ran\n'",
            ..BY_SYMLINK
        },
        Case { name: "by hard link", ..BY_HARD_LINK },
        Case { name: "by hard link, with a forged argv[0]", attack: forged, ..BY_HARD_LINK },
        Case { name: "coreutils", ..COREUTILS },
        Case { name: "coreutils, with a forged argv[0]", attack: forged, ..COREUTILS },
    ];
    run_denial_cases(&cases, "/cases", Spec::default());
}

#[test]
#[ignore = "needs root"]
fn binary_entry_allows_all_applets_and_self_exec_is_checked_by_argv() {
    let setup =
        "mkdir opt; cp $ROOTFS/busybox/usr/bin/busybox opt; ln opt/busybox opt/uname".into();
    let spec = Spec { image: "busybox", shell: "/bin/sh", setup, ..Spec::default() };
    let mut container =
        Container::start(Node::get_shared(), &spec, build_protect_config(&["/bin/sh", "/bin/ls"]));
    container.assert_runs("exec -a ls /proc/self/exe /");
    container.assert_runs("exec -a -sh /bin/sh -c :");
    assert_eq!(container.assert_blocks("exec -a id /proc/self/exe", Applet).executable, "/bin/id");
    assert_eq!(container.assert_blocks("id", Applet).executable, "/usr/bin/id");
    container.assert_blocks("/opt/uname", Applet);

    container.set_policy(build_protect_config(&["/bin/busybox", "/opt/busybox"]));
    container.assert_runs("id; /opt/uname; exec -a id /proc/self/exe");
}
