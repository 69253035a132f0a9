//! Checks that the development guide documents the command line.

use std::process::Command;

#[test]
fn guide_documents_every_command() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let guide = std::fs::read_to_string(root.join("../docs/development.md")).unwrap();
    let help = Command::new(env!("CARGO_BIN_EXE_xtask")).arg("--help").output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let listing = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = listing.map_while(|line| line.split_whitespace().next()).collect();
    assert!(!commands.is_empty(), "no commands in:\n{help}");
    for command in commands.into_iter().filter(|command| *command != "help") {
        assert!(guide.contains(&format!("cargo xtask {command}")), "{command} is not in the guide");
    }
}
