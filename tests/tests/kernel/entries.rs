//! Entries with unnormalized, non-ASCII or missing paths.

use palisade_agent::engine::Reason::NotListed;

use crate::harness::{Container, Node, Spec, build_protect_config};

#[test]
#[ignore = "needs root"]
fn normalizes_entries_and_lists_missing_ones() {
    let setup = "mkdir -p 'opt/my app' opt/lib opt/libexec; echo=$ROOTFS/debian/usr/bin/echo
                 for f in 'opt/my app/größe 工具' opt/lib/a opt/libexec/a data/a; do cp $echo \"$f\"; done";
    let entries = [
        "/bin/bash",
        "//usr///bin/./id",
        "/usr/lib/../bin/true",
        "/opt/my app/größe 工具",
        "prefix /opt/lib",
        "prefix /sbin/",
        "/usr/bin/no-such-program",
        "/usr/bin",
        "prefix /no/such/directory",
        "mutable /made/later",
    ];
    let mut container = Container::start(
        Node::get_shared(),
        &Spec { setup: setup.into(), ..Spec::default() },
        build_protect_config(&entries),
    );
    container.assert_runs("/usr/bin/bash -c :; id; /bin/true; '/opt/my app/größe 工具'; /opt/lib/a; /usr/sbin/chroot --version");
    assert_eq!(container.assert_blocks("/opt/libexec/a", NotListed).executable, "/opt/libexec/a");
    let missing =
        container.node.with_engine(|engine| engine.missing_entries(&container.id).to_vec());
    assert_eq!(missing, ["/usr/bin/no-such-program", "/usr/bin", "/no/such/directory"]);

    let violation = container.assert_blocks("cd /data; ./a; exit", NotListed);
    assert_eq!(
        [violation.executable, violation.invoked, violation.parent],
        ["/data/a", "./a", "/usr/bin/bash"]
    );
    container.set_policy(build_protect_config(&["prefix /"]));
    container.assert_runs("/data/a; /opt/libexec/a");
}

/// The hash of a name depends on its length, and scripts and binaries use different code paths.
#[test]
#[ignore = "needs root"]
fn distinguishes_names_by_last_byte_at_each_length() {
    let stems = [8, 9, 15, 16].map(|len| "n".repeat(len - 1));
    let setup = format!(
        "mkdir -p opt/binary opt/script; for name in {}; do
             cp $ROOTFS/debian/usr/bin/true opt/binary/$name
             echo '#!/usr/bin/true' >opt/script/$name; chmod +x opt/script/$name
         done",
        stems.each_ref().map(|stem| format!("{stem}1 {stem}2")).join(" ")
    );
    let paths =
        ["binary", "script"].map(|kind| stems.each_ref().map(|stem| format!("/opt/{kind}/{stem}")));
    let paths = paths.as_flattened();
    let entries: Vec<_> =
        paths.iter().map(|path| format!("{path}1")).chain(["/bin/bash".to_owned()]).collect();
    let mut container = Container::start(
        Node::get_shared(),
        &Spec { setup, ..Spec::default() },
        build_protect_config(&entries),
    );
    for path in paths {
        container.assert_runs(&format!("{path}1"));
        let blocked = format!("{path}2");
        assert_eq!(container.assert_blocks(&blocked, NotListed).executable, blocked);
    }
}
