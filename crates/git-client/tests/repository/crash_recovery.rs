//! No commit is lost or duplicated when the process crashes or a connection is interrupted.

use std::fs;
use std::sync::mpsc;

use anyhow::Result;
use palisade_git_client::{Credentials, Error, Repository};

use crate::harness::{Server, commit_file, create_remote, open_repository, sync_blocking};

#[test]
fn truncated_journal_recovers_prefix_of_commits() -> Result<()> {
    let (server, (dir, repository)) = (Server::start()?, open_repository()?);
    server.add_external_commits(&["M 100644 inline 0\ndata 1\n0"])?;
    for name in ["1", "2", "3", "4"] {
        if name < "4" {
            sync_blocking(&repository, &server.create_remote()?)?;
        }
        commit_file(&repository, name, name)?;
    }
    let journal = fs::read(dir.path().join("journal"))?;
    let (copy_dir, mut max_file_count) = (tempfile::tempdir()?, 0);
    for truncated_len in (journal.len() % 3..=journal.len()).step_by(3) {
        // A power failure may leave zeros at the end of the file.
        let zeros = vec![0; if truncated_len % 2 == 0 && truncated_len > 20 { 40 } else { 0 }];
        fs::write(copy_dir.path().join("journal"), [&journal[..truncated_len], &zeros].concat())?;
        let recovered = Repository::open(copy_dir.path())?;
        let files = recovered.list_files("");
        assert_eq!(files, ["0", "1", "2", "3", "4"][..files.len()]);
        assert_eq!(recovered.read_recent_messages()?.len(), files.len());
        assert_eq!(recovered.is_cloned(), !files.is_empty());
        for file in &files {
            assert_eq!(recovered.read_file(file)?.as_deref(), Some(file.as_bytes()));
        }
        assert!(files.len() >= max_file_count);
        max_file_count = files.len();
        commit_file(&recovered, "after", "")?;
        drop(recovered);
        assert_eq!(Repository::open(copy_dir.path())?.list_files("").len(), max_file_count + 1);
    }
    assert_eq!(max_file_count, 5);
    Ok(())
}

#[test]
fn lost_push_response_does_not_duplicate_commits() -> Result<()> {
    for (should_restart, external_count) in [(false, 0), (true, 0), (false, 2), (true, 1100)] {
        let (server, (dir, mut repository)) = (Server::start()?, open_repository()?);
        commit_file(&repository, "same", "0")?;
        sync_blocking(&repository, &server.create_remote()?)?;
        let lossy_url = server.serve_http(|request| {
            request.forward().map(|response| if request.is_push() { vec![] } else { response })
        })?;
        commit_file(&repository, "same", "1")?;
        commit_file(&repository, "same", "2")?;
        assert!(matches!(
            sync_blocking(&repository, &create_remote(&lossy_url, Credentials::default())?),
            Err(Error::Connection(_))
        ));
        assert_eq!((server.read_subjects()?.len(), repository.backlog_len()), (3, 2));

        commit_file(&repository, "same", "3")?;
        server.add_external_commits(&vec![""; external_count])?;
        if should_restart {
            drop(repository);
            repository = Repository::open(dir.path())?;
        }
        assert_eq!(sync_blocking(&repository, &server.create_remote()?)?.pushed_count, 3);
        assert_eq!(
            server.read_subjects()?,
            [vec!["same"; 3], vec!["theirs"; external_count], vec!["same"]].concat()
        );
        assert_eq!(server.run_git("show main:same")?, "3");
        server.assert_matches(&repository)?;
    }
    Ok(())
}

#[test]
fn next_sync_resumes_cancelled_push() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    let (pushed_sender, mut pushed_receiver) = tokio::sync::mpsc::unbounded_channel();
    let (release, released) = mpsc::channel::<()>();
    let blocking_url = server.serve_http(move |request| {
        let response = request.forward();
        if request.is_push() {
            pushed_sender.send(())?;
            released.recv()?;
        }
        response
    })?;
    commit_file(&repository, "a", "")?;
    let blocking_remote = create_remote(&blocking_url, Credentials::default())?;
    tokio::runtime::Runtime::new()?.block_on(async {
        tokio::select! {
            outcome = repository.sync(&blocking_remote) => panic!("the sync completed before cancellation: {outcome:?}"),
            _ = pushed_receiver.recv() => drop(release),
        }
    });
    commit_file(&repository, "b", "")?;
    sync_blocking(&repository, &server.create_remote()?)?;
    assert_eq!(server.read_subjects()?, ["a", "b"]);
    Ok(())
}

#[test]
fn rejects_second_writer_and_unknown_journal_version() -> Result<()> {
    let (dir, repository) = open_repository()?;
    let get_open_error =
        || Repository::open(dir.path()).err().map(|error| error.to_string()).unwrap_or_default();
    assert!(get_open_error().contains("another writer"));
    drop(repository);
    assert_eq!(get_open_error(), "");
    fs::write(dir.path().join("journal"), "palisade journal 2\nkept")?;
    assert!(get_open_error().contains("another version"));
    assert!(fs::read(dir.path().join("journal"))?.ends_with(b"kept"));
    Ok(())
}
