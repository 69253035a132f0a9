//! Simulates a full disk with `RLIMIT_FSIZE`, which needs no root.

use std::process::Command;

use anyhow::{Result, ensure};
use palisade_git_client::Repository;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{Server, commit_file, generate_text, open_repository, sync_blocking};

const SUBPROCESS_VARIABLE: &str = "PALISADE_TEST_SUBPROCESS";

fn set_file_size_limit(bytes: Option<u64>) -> Result<()> {
    let maximum = getrlimit(Resource::Fsize).maximum;
    Ok(setrlimit(Resource::Fsize, Rlimit { current: bytes.or(maximum), maximum })?)
}

#[test]
fn full_disk_rejects_commits_but_pushes_and_recovers() -> Result<()> {
    // The limit applies to the whole process, so the test reruns itself in a subprocess that
    // ignores SIGXFSZ.
    if std::env::var_os(SUBPROCESS_VARIABLE).is_none() {
        let mut subprocess = Command::new("sh");
        subprocess
            .args(["-c", r#"trap '' XFSZ; exec "$0" full_disk::"#])
            .arg(std::env::current_exe()?);
        let output = subprocess.env(SUBPROCESS_VARIABLE, "1").output()?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        ensure!(stdout.contains("ok. 1 passed"), "{stdout}");
        return Ok(());
    }
    let (server, (dir, repository)) = (Server::start()?, open_repository()?);
    let remote = server.create_remote()?;
    sync_blocking(&repository, &remote)?;
    let fill_disk = |seed: u64| {
        set_file_size_limit(Some(200_000))?;
        let attempts = (0..).map(|index| {
            commit_file(&repository, &format!("{}", index % 5), &generate_text(seed + index, 5000))
        });
        let error = attempts.filter_map(Result::err).next().expect("the iterator is infinite");
        ensure!(error.is_disk_full(), "{error}");
        Ok(repository.backlog_len())
    };

    // A push frees disk space.
    let first_backlog = fill_disk(0)?;
    assert_eq!(repository.read_recent_messages()?.len(), first_backlog);
    assert_eq!(sync_blocking(&repository, &remote)?.pushed_count, first_backlog);
    let second_backlog = fill_disk(100)?;
    assert!(second_backlog > 20);

    // With no free space, the backlog is still rebased onto another client's push.
    set_file_size_limit(Some(20))?;
    server.add_external_commits(&["M 100644 inline theirs\ndata 1\nx"])?;
    assert_eq!(sync_blocking(&repository, &remote)?.pushed_count, second_backlog);
    assert!(repository.has_content("theirs", b"x"));
    assert!(repository.read_file("theirs").unwrap_err().is_disk_full());
    assert!(commit_file(&repository, "late", "").unwrap_err().is_disk_full());

    set_file_size_limit(None)?;
    commit_file(&repository, "late", "")?;
    sync_blocking(&repository, &remote)?;
    assert_eq!(server.read_subjects()?.len(), first_backlog + second_backlog + 2);
    server.assert_matches(&repository)?;
    drop(repository);
    server.assert_matches(&Repository::open(dir.path())?)
}
