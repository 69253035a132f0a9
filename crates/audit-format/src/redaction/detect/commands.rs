//! Finds the passwords that well-known programs take after a flag such as `-p`, whose name does not
//! denote a credential.

use std::{ops::Range, sync::LazyLock};

use regex::Regex;

use super::values::ValueFilter;

/// Each program, and the flags that its password follows. `mysql -p` followed by a space prompts
/// for the password instead.
const PASSWORD_FLAGS: [(&str, &str); 6] = [
    ("(?:mysql|mariadb)[-a-z]*", "-p"),
    ("(?:redis|valkey)-cli", "-a +"),
    ("sshpass|mongosh|mongodump|mongorestore|(?:docker|podman|registry) login", "-p +"),
    ("ldap(?:add|delete|modify|search|whoami)", "-w +"),
    ("curl", r#"(?:-u *|--user[ =])["']?[^[:space:]:]{0,128}:"#),
    ("etcdctl", r#"--user[ =]["']?[^[:space:]:]{0,128}:"#),
];

static COMMAND: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = PASSWORD_FLAGS.map(|(program, flag)| {
        let argument = r#"("[^"]*"|'[^']*'|[^[:space:]"']+)"#;
        format!(r"(?-u:\b)(?:{program})(?: (?:[^\n;|&]|\\\n)*?)?? {flag}{argument}")
    });
    Regex::new(&patterns.join("|")).expect("the patterns are constant")
});

/// Appends the byte range of each such password in the command lines of `text` to `spans`.
pub fn find_command_passwords(text: &str, spans: &mut Vec<Range<usize>>) {
    if !text.contains(" -") || !COMMAND.is_match(text) {
        return;
    }
    for groups in COMMAND.captures_iter(text) {
        let Some(argument) = groups.iter().skip(1).flatten().next() else { continue };
        // A reference such as `$(cat file)` extends beyond the argument.
        let is_reference = argument.as_str().starts_with("$(");
        if !is_reference
            && ValueFilter::Password.matches(argument.as_str().trim_matches(['"', '\'', '\\']))
        {
            spans.push(argument.range());
        }
    }
}
