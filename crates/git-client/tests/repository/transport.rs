//! The requests that the client sends, and its handling of faulty servers.

use anyhow::Result;
use palisade_git_client::{Credentials, Error, Remote};

use crate::harness::{
    Server, commit_file, create_remote, generate_text, open_repository, sync_blocking,
};

fn build_response(line: &str) -> Result<Vec<u8>> {
    Ok(format!("HTTP/1.0 {line}\r\n\r\nprivate page").into())
}

#[test]
fn sends_basic_and_bearer_credentials() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    let to_field = |text: &str| Some(text.to_owned());
    for (header, credentials) in [
        (
            "Basic bWU6cDp3",
            Credentials {
                username: to_field("me\n"),
                password: to_field("p:w\r\n"),
                ..Default::default()
            },
        ),
        (
            "Basic eC10b2tlbi1hdXRoOnQ=",
            Credentials { password: to_field("t"), ..Default::default() },
        ),
        (
            "Bearer t0k",
            Credentials { bearer_token: to_field("\u{feff}t0k\n"), ..Default::default() },
        ),
    ] {
        let url = server.serve_http(move |request| {
            match request.head.contains(&format!("authorization: {header}\r\n")) {
                true => request.forward(),
                false => build_response("401 Unauthorized"),
            }
        })?;
        commit_file(&repository, "a", header)?;
        assert!(matches!(
            sync_blocking(&repository, &create_remote(&url, Credentials::default())?),
            Err(Error::Authentication(_))
        ));
        assert_eq!(sync_blocking(&repository, &create_remote(&url, credentials)?)?.pushed_count, 1);
    }
    Ok(())
}

#[test]
fn errors_omit_response_content() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    let git_content_type = "200 OK\r\nContent-Type: application/x-git-receive-pack-advertisement";
    for line in [
        "200 OK",
        git_content_type,
        "203 private",
        "404 private",
        "500 private",
        "302 Found\r\nLocation: /private",
    ] {
        let url = server.serve_http(move |_| build_response(line))?;
        let error =
            sync_blocking(&repository, &create_remote(&url, Credentials::default())?).unwrap_err();
        assert!(!format!("{error} {error:?}").contains("priv"), "{error}");
    }
    Ok(())
}

#[test]
fn follows_only_same_origin_redirects() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    let other_origin_url = server.serve_http(|request| request.forward())?;
    let url = server.serve_http(move |request| match request.head.split('/').nth(1) {
        Some("r") => build_response(&format!(
            "301 Moved\r\nLocation: /r.git{}",
            request.head[6..].split(' ').next().unwrap()
        )),
        Some("moved") => {
            build_response(&format!("301 Moved\r\nLocation: {other_origin_url}/info/refs"))
        }
        _ => request.forward(),
    })?;
    commit_file(&repository, "a", "")?;
    let error = sync_blocking(
        &repository,
        &create_remote(&url.replace("r.git", "moved"), Credentials::default())?,
    )
    .unwrap_err();
    assert!(error.to_string().contains("redirects"), "{error}");
    assert_eq!(
        sync_blocking(
            &repository,
            &create_remote(&url.replace(".git", ""), Credentials::default())?
        )?
        .pushed_count,
        1
    );
    Ok(())
}

#[test]
fn does_not_connect_to_disallowed_address() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    let url = server.serve_http(|request| request.forward())?;
    let error =
        sync_blocking(&repository, &Remote::new(&url, "main", Credentials::default(), |_| false)?)
            .unwrap_err();
    assert!(error.to_string().contains("not permitted"), "{error}");
    sync_blocking(&repository, &create_remote(&url, Credentials::default())?)?;
    Ok(())
}

#[test]
fn reduces_batch_size_after_http_413() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    let url = server.serve_http(|request| {
        if request.body.len() > 100_000 { build_response("413 No") } else { request.forward() }
    })?;
    let remote = create_remote(&url, Credentials::default())?;
    (0..20).try_for_each(|index| commit_file(&repository, "a", &generate_text(index, 10_000)))?;
    assert_eq!(sync_blocking(&repository, &remote)?.pushed_count, 20);
    commit_file(&repository, "a", &generate_text(0, 150_000))?;
    assert!(matches!(sync_blocking(&repository, &remote), Err(Error::PushTooLarge)));
    Ok(())
}

#[test]
fn sends_complete_packs_to_no_thin_server() -> Result<()> {
    let (server, (_dir, repository)) = (Server::start()?, open_repository()?);
    let empty_server = Server::start()?;
    let url = server.serve_http(move |request| {
        if request.is_push() {
            let start = request.body.windows(4).position(|bytes| bytes == b"PACK").unwrap();
            empty_server.run_git_with_stdin("index-pack --stdin", &request.body[start..])?;
        }
        Ok(String::from_utf8(request.forward()?)?.replace(" delete-refs ", " no-thin x-y ").into())
    })?;
    for name in ["a", "b", "c"] {
        commit_file(&repository, &format!("d/{name}1"), "")?;
        commit_file(&repository, &format!("d/{name}2"), "")?;
        sync_blocking(&repository, &create_remote(&url, Credentials::default())?)?;
    }
    server.assert_matches(&repository)
}

#[test]
fn corrupt_pack_fails_or_yields_correct_content() -> Result<()> {
    let server = Server::start()?;
    let build_version =
        |index| format!("M 100644 inline d/f\ndata 301\n{}{index}", generate_text(0, 300));
    server.add_external_commits(&[&build_version(1), &build_version(2)])?;
    let (mut cached, mut request_count) = (std::collections::HashMap::new(), 0);
    let url = server.serve_http(move |request| {
        let mut response: Vec<u8> = cached
            .entry(request.head.clone())
            .or_insert_with(|| request.forward().unwrap())
            .clone();
        if let Some(start) = response.windows(4).position(|bytes| bytes == b"PACK") {
            request_count += 1;
            let index = start + request_count * 7 % (response.len() - start - 30);
            response[index] ^= 1 << (request_count % 8);
        }
        Ok(response)
    })?;
    let mut failure_count = 0;
    for _ in 0..100 {
        let (_dir, repository) = open_repository()?;
        match sync_blocking(&repository, &create_remote(&url, Credentials::default())?) {
            Ok(_) => {
                assert!(repository.has_content("d/f", (generate_text(0, 300) + "2").as_bytes()))
            }
            Err(_) => failure_count += usize::from(!repository.is_cloned()),
        }
    }
    assert!(failure_count > 50);
    Ok(())
}
