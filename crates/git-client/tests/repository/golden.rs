//! The journal that the audit component of release 0.1.0 (commit 6d339f2) wrote.
//!
//! The component cloned a branch of three commits, pushed a fourth, and then queued three that the
//! server rejected. The journal therefore holds a record of every tag.

use std::fs;

use anyhow::{Context, Result};
use palisade_git_client::Repository;
use tempfile::TempDir;

use crate::harness::{Server, sync_blocking};

const JOURNAL: &[u8] = include_bytes!("../golden/v0.1.0/journal");
const DIRECTORY: &str = "clusters/prod/v1";

fn open_golden_journal() -> Result<(TempDir, Repository)> {
    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("journal"), JOURNAL)?;
    let repository = Repository::open(directory.path())?;
    Ok((directory, repository))
}

#[test]
fn loads_base_and_backlog_from_golden_journal() -> Result<()> {
    let (_directory, repository) = open_golden_journal()?;
    assert!(repository.is_cloned());
    assert_eq!(repository.backlog_len(), 3);

    let expected_files = [
        ("configmaps/shop/cloned.yaml", "  color: red\n"),
        ("configmaps/shop/edited.yaml", "  color: blue\n"),
        ("configmaps/shop/pushed.yaml", "  color: green\n"),
        ("secrets/shop/login.yaml", "type: Opaque\n"),
    ]
    .map(|(name, last_line)| (format!("{DIRECTORY}/{name}"), last_line));
    assert_eq!(repository.list_files(""), expected_files.clone().map(|(path, _)| path));
    for (path, last_line) in expected_files {
        let content = String::from_utf8(repository.read_file(&path)?.context("no such file")?)?;
        assert!(content.ends_with(last_line), "{path} holds:\n{content}");
    }

    let messages = repository.read_recent_messages()?;
    let subjects: Vec<_> = messages.iter().filter_map(|message| message.lines().next()).collect();
    assert_eq!(
        subjects,
        [
            "[CREATE] v1/secrets/shop/login by alice",
            "[DELETE] v1/configmaps/shop/removed by carol",
            "[UPDATE] v1/configmaps/shop/edited by bob",
            "[CREATE] v1/configmaps/shop/pushed by alice",
            "[CREATE] v1/configmaps/shop/removed by alice",
            "[CREATE] v1/configmaps/shop/edited by alice",
            "[CREATE] v1/configmaps/shop/cloned by alice",
        ]
    );
    Ok(())
}

#[test]
fn pushes_golden_backlog_with_original_authors_and_dates() -> Result<()> {
    let ((_directory, repository), server) = (open_golden_journal()?, Server::start()?);
    sync_blocking(&repository, &server.create_remote()?)?;
    assert_eq!(repository.backlog_len(), 0);
    assert_eq!(
        server.run_git("log --reverse --format=%an,%at main")?,
        "bob,1799366531\ncarol,1799366531\nalice,1799366531\n"
    );
    let edited = server.run_git(&format!("show main:{DIRECTORY}/configmaps/shop/edited.yaml"))?;
    assert!(edited.ends_with("  color: blue\n"), "{edited}");
    server.assert_matches(&repository)
}
