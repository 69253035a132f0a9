//! Scripts and their interpreters.

use palisade_agent::engine::Reason::{Drifted, Interpreter, NotListed, ScriptAsOption, Unreadable};

use crate::harness::{
    Case, Container, Node, Spec, build_protect_config, get_env_var, get_kernel_version,
    run_denial_cases,
};

/// `script` and `second` print `ran` through a private copy of dash, which `sh` links to.
const SCRIPT: Case = Case {
    setup: r"cp $ROOTFS/debian/usr/bin/dash .; cp dash dash2; ln -s dash sh
             printf '#!@/sh\necho ran\n' >script; cp script second; chmod +x script second
             printf '#!/usr/bin/env dash\necho ran\n' >by-env; printf '#!@/script\n' >nested
             printf '#!@/dash2\necho ran\n' >middle; chmod +x by-env nested middle",
    entries: &["@/script"],
    control: "@/script",
    attack: "@/script",
    reason: Interpreter,
    ..Case::DEFAULT
};

#[test]
#[ignore = "needs root"]
fn allows_interpreter_only_for_listed_script() {
    let cases = [
        Case { name: "an unlisted script", attack: "@/second", reason: NotListed, ..SCRIPT },
        Case {
            name: "an unlisted script of a listed interpreter",
            entries: &["@/script", "@/sh"],
            attack: "@/second",
            reason: NotListed,
            ..SCRIPT
        },
        Case { name: "the script rewritten", tamper: "echo : >>script", reason: Drifted, ..SCRIPT },
        Case {
            name: "the interpreter by itself",
            attack: "@/sh -c 'echo ran'",
            reason: NotListed,
            ..SCRIPT
        },
        Case {
            name: "the interpreter given the script",
            attack: "@/sh @/script",
            reason: NotListed,
            ..SCRIPT
        },
        Case {
            name: "the interpreter through env",
            entries: &["@/script", "@/by-env"],
            attack: "PATH=@ @/by-env",
            reason: NotListed,
            ..SCRIPT
        },
        Case { name: "the interpreter overwritten", tamper: "cp dash2 dash", ..SCRIPT },
        Case { name: "the interpreter re-linked", tamper: "ln -sf dash2 sh", ..SCRIPT },
        Case {
            name: "the interpreter re-linked to a script",
            tamper: "ln -sf middle sh",
            ..SCRIPT
        },
        Case {
            name: "the interpreter of a nested script",
            entries: &["@/nested"],
            control: "@/nested",
            tamper: "cp dash2 dash",
            attack: "@/nested",
            ..SCRIPT
        },
        Case {
            name: "the interpreter of a mutable script",
            entries: &["mutable @/script"],
            control: "echo : >>script; @/script",
            tamper: "ln -sf dash2 sh",
            ..SCRIPT
        },
        Case {
            name: "the script as an option",
            tamper: "ln -s script ./-c",
            attack: "python3 -Sc 'import os; os.execv(\"-c\", [\"x\", \"echo ran\"])'",
            reason: ScriptAsOption,
            ..SCRIPT
        },
        Case {
            name: "the dynamic loader by itself",
            attack: "/lib64/ld-linux-x86-64.so.2 @/other ran",
            ..Case::DEFAULT
        },
    ];
    run_denial_cases(&cases, "/cases", Spec::default());
}

/// From Linux 7.0, `kill` infers from the closed files and the arguments whether a script runs.
#[test]
#[ignore = "needs root"]
fn distinguishes_script_from_program_with_similar_exec() {
    let setup = r"printf '#!/bin/dash -e\necho ran' >script; cp script unlisted
                  printf '#!usr/bin/bash\necho ran' >relative; chmod +x script unlisted relative
                  cp $ROOTFS/debian/lib64/ld-linux-x86-64.so.2 data/loader";
    let entries = ["/bin/bash", "/usr/bin/ls", "/usr/bin/mount", "/usr/bin/python3", "/script"];
    let spec = Spec { setup: setup.into(), ..Spec::default() };
    let mut container = Container::start(Node::get_shared(), &spec, build_protect_config(&entries));
    let many_files_command = r#"ulimit -n 2048; python3 -Sc 'import os
for _ in range(1500): os.open("/", os.O_RDONLY)
os.execv("/usr/bin/ls", ["ls", "/usr/bin/ls"])'"#;
    // The loader is on the overlay first, and then on a volume.
    for mount in [":", "mount --bind /data/loader /lib64/ld-linux-x86-64.so.2"] {
        container.assert_runs(mount);
        for command in ["ls /usr/bin/ls", "/usr/bin/ls -d /usr/bin/ls", many_files_command] {
            assert_eq!(container.assert_runs(command), "/usr/bin/ls\n");
        }
        // As in `su - USER -c /bin/bash`, the arguments look like those of a script's interpreter.
        let login_command = "(exec -a -bash /bin/bash -c /bin/bash <<<'echo ran')";
        for command in [login_command, "/script", "bash -c 'exec /script'"] {
            assert_eq!(container.assert_runs(command), "ran\n");
        }
        for script in ["/unlisted", "/relative"] {
            assert_eq!(container.assert_blocks(script, NotListed).executable, script);
        }
    }
}

/// From kernel 6.7, an unprivileged user namespace can mount its own `binfmt_misc`.
#[test]
#[ignore = "needs root"]
fn denies_unlisted_binfmt_handler_or_file() {
    let setup = r"printf '#!/bin/dash\necho ran' >data/script; echo 'echo ran' >data/listed.x
                  cp data/listed.x data/unlisted.x; chmod +x data/*";
    let entries =
        ["/bin/bash", "/usr/bin/unshare", "/usr/bin/mount", "/data/script", "/data/listed.x"];
    let spec = Spec { setup: setup.into(), ..Spec::default() };
    let mut container = Container::start(Node::get_shared(), &spec, build_protect_config(&entries));
    assert_eq!(container.assert_runs("/data/script"), "ran\n");
    let mount = container.run("unshare -Urm mount -t binfmt_misc none /tmp");
    assert_eq!(container.take_violations(), [], "the policy denied the mount: {mount:?}");
    if mount.status != 0 {
        // Before 6.7 the kernel rejects the mount, so a container cannot register a handler.
        let version = get_kernel_version();
        assert!(version < (6, 7), "cannot mount binfmt_misc on kernel {version:?}: {mount:?}");
        return;
    }
    let build_handler_command = |handler: &str, file: &str| {
        format!(
            "unshare -Urm bash -c 'mount -t binfmt_misc none /tmp
             echo :x:E::x::{handler} >/tmp/register; exec /data/{file}.x'"
        )
    };
    assert_eq!(container.assert_runs(&build_handler_command("/bin/dash:", "listed")), "ran\n");
    container.assert_blocks(&build_handler_command("/usr/bin/echo:", "listed"), Interpreter);
    container.assert_blocks(&build_handler_command("/bin/dash:", "unlisted"), NotListed);
    let open_file_reason =
        if get_env_var("PALISADE_BACKEND") == "lsm" { NotListed } else { Unreadable };
    container.assert_blocks(&build_handler_command("/bin/dash:O", "unlisted"), open_file_reason);
}
