//! The pushed objects equal those that Git would create.

use std::fs;

use anyhow::Result;
use palisade_git_client::{Commit, Edit, Error, Repository};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::harness::{
    Server, build_commit, commit_file, generate_text, open_repository, sync_blocking,
};

/// A path, and its content unless it is removed.
type Change = (String, Option<&'static str>);

#[derive(Clone, Debug)]
enum Step {
    Commit(Vec<Change>),
    ExternalCommit(Change),
    Sync,
    Reopen,
}

/// Uses few names and contents, so that files and directories conflict, hit the edge cases of Git's
/// sort order, and are recreated.
fn arbitrary_step() -> impl Strategy<Value = Step> {
    let path = vec(select(["a", "a.b", "a-", "a0", "é"].as_slice()), 1..4)
        .prop_map(|names| names.join("/"));
    let change = (path, select([None, Some(""), Some("x"), Some("y")].as_slice()));
    prop_oneof![
        8 => vec(change.clone(), 0..4).prop_map(Step::Commit),
        1 => change.prop_map(Step::ExternalCommit),
        1 => Just(Step::Sync),
        1 => Just(Step::Reopen),
    ]
}

fn format_command((path, content): &Change) -> String {
    match content {
        Some(content) => format!("M 100644 inline {path}\ndata {}\n{content}\n", content.len()),
        None => format!("D {path}\n"),
    }
}

/// Returns the fast-import commands for `changes`, and updates the list of existing `files`. Skips
/// the removal of a directory, which fast-import would perform recursively.
fn format_commands(changes: &[Change], files: &mut Vec<String>) -> String {
    let is_below = |path: &str, directory: &str| path.starts_with(&format!("{directory}/"));
    let mut script = String::new();
    for change @ (path, content) in changes {
        if content.is_some() || files.contains(path) {
            files.retain(|file| file != path && !is_below(file, path) && !is_below(path, file));
            files.extend(content.map(|_| path.clone()));
            script += &format_command(change);
        }
    }
    script
}

fn run_steps(steps: Vec<Step>) -> Result<()> {
    let (server, oracle, (dir, mut repository)) =
        (Server::start()?, Server::start()?, open_repository()?);
    let (mut backlog, mut script, mut files) = (Vec::new(), Vec::new(), Vec::new());
    for step in steps.into_iter().chain([Step::Commit(vec![]), Step::Sync, Step::Reopen]) {
        match step {
            Step::Commit(changes) => {
                let edits = changes
                    .iter()
                    .map(|(path, text)| Edit { path, content: text.map(str::as_bytes) });
                repository.commit(&build_commit("ours\n"), &edits.collect::<Vec<_>>())?;
                backlog.push(changes);
            }
            Step::ExternalCommit(change) => {
                let commands = format_commands(&[change], &mut files);
                server.add_external_commits(&[&commands])?;
                script.push(commands);
            }
            Step::Sync => {
                assert_eq!(
                    sync_blocking(&repository, &server.create_remote()?)?.pushed_count,
                    backlog.len()
                );
                script
                    .extend(backlog.drain(..).map(|changes| format_commands(&changes, &mut files)));
            }
            Step::Reopen => {
                drop(repository);
                repository = Repository::open(dir.path())?;
            }
        }
        assert_eq!(repository.backlog_len(), backlog.len());
    }
    oracle.add_external_commits(&script.iter().map(String::as_str).collect::<Vec<_>>())?;
    assert_eq!(server.run_git("log --format=%T main")?, oracle.run_git("log --format=%T main")?);
    server.read_subjects()?;
    server.assert_matches(&repository)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn trees_match_git_fast_import(steps in vec(arbitrary_step(), 0..50)) {
        run_steps(steps).unwrap();
    }
}

#[test]
fn sanitizes_author_name_email_and_date() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    for (author, email, time) in
        [("eve <x> 1 +0000\nparent 0", "a>b\n\n<", 5), (" ", "", -1), ("é\0", "e", i64::MAX)]
    {
        repository.commit(&Commit { author, email, time, message: "a\0b" }, &[])?;
    }
    sync_blocking(&repository, &server.create_remote()?)?;
    assert_eq!(server.read_subjects()?, ["a\u{fffd}b"; 3]);
    let identities = server.run_git("log --reverse --format=%an|%ae|%cn main")?;
    assert_eq!(
        identities,
        "eve _x_ 1 +0000_parent 0|a_b___|Palisade\nunknown||Palisade\né_|e|Palisade\n"
    );
    Ok(())
}

#[test]
fn rejects_unsafe_path_without_side_effects() -> Result<()> {
    let (_dir, repository) = open_repository()?;
    let (long_name, deep_path) = ("n".repeat(256), "a/".repeat(64) + "a");
    let reserved_paths =
        [".git/x", "a/.GIT/x", "git~1/x", ".git./x", ".g\u{200c}it/x", "a\\.git", ".gitmodules"];
    for path in ["", "/a", "a/", "a//b", "../a", "a/./b", "a\0", "a\nb", &long_name, &deep_path]
        .into_iter()
        .chain(reserved_paths)
    {
        let edits = ["fine", path].map(|path| Edit { path, content: Some(b"") });
        assert!(
            matches!(repository.commit(&build_commit(""), &edits), Err(Error::Invalid(_))),
            "{path:?}"
        );
    }
    assert_eq!((repository.backlog_len(), repository.list_files("").len()), (0, 0));
    let max_len_path = format!("system:node/{}", &long_name[1..]);
    commit_file(&repository, &max_len_path, "")?;
    assert_eq!(repository.list_files("system:node"), [max_len_path]);
    Ok(())
}

#[test]
fn pushes_large_backlog_in_order_and_clones_result() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    let paths: Vec<_> = (0..4100).map(|index| format!("{}/{}", index % 7, index % 61)).collect();
    for (index, path) in paths.iter().enumerate() {
        commit_file(&repository, path, &format!("{}{index}", "the same start ".repeat(9)))?;
    }
    assert_eq!(sync_blocking(&repository, &server.create_remote()?)?.pushed_count, paths.len());
    assert_eq!(server.read_subjects()?, paths);
    for use_offset_deltas in [true, false] {
        server
            .run_git(&format!("-c repack.useDeltaBaseOffset={use_offset_deltas} repack -adfq"))?;
        let (_dir, clone) = open_repository()?;
        assert!(!clone.is_cloned());
        sync_blocking(&clone, &server.create_remote()?)?;
        assert!(clone.is_cloned());
        server.assert_matches(&clone)?;
    }
    Ok(())
}

#[test]
fn compaction_bounds_journal_size() -> Result<()> {
    let (server, (dir, repository)) = (Server::start()?, open_repository()?);
    commit_file(&repository, "old/file", "from the start")?;
    let padding = " ".repeat(1 << 20);
    for round in 0..5 {
        for index in 0..4 {
            commit_file(&repository, "busy", &(generate_text(4 * round + index, 20) + &padding))?;
        }
        sync_blocking(&repository, &server.create_remote()?)?;
        assert!(fs::metadata(dir.path().join("journal"))?.len() < 10 << 20);
    }
    server.assert_matches(&repository)?;
    drop(repository);
    server.assert_matches(&Repository::open(dir.path())?)
}
