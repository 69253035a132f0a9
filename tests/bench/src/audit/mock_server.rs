//! A mock Git server that only stores pushes, so that server-side work is not measured.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc::{self, Receiver, Sender},
    thread,
};

use anyhow::{Context, Result};

/// Starts the server. Returns its URL and a receiver of each push's request body, in the input
/// format of `git receive-pack --stateless-rpc`.
pub fn start() -> Result<(String, Receiver<Vec<u8>>)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}/sink", listener.local_addr()?);
    let (pushes, received) = mpsc::channel();
    thread::spawn(move || {
        let mut reference = format!("{} capabilities^{{}}", "0".repeat(40));
        listener.incoming().try_for_each(|socket| handle_request(&socket?, &mut reference, &pushes))
    });
    Ok((url, received))
}

fn handle_request(
    mut socket: &TcpStream,
    reference: &mut String,
    pushes: &Sender<Vec<u8>>,
) -> Result<()> {
    let (mut input, mut headers) = (BufReader::new(socket), String::new());
    while input.read_line(&mut headers)? > "\r\n".len() {}
    let service = if headers.contains("git-upload-pack") { "upload" } else { "receive" };
    let (kind, lines) = match headers.lines().find_map(|line| line.strip_prefix("content-length: "))
    {
        None => ("advertisement", vec![format!("{reference}\0report-status")]),
        Some(length) => {
            let mut push = vec![0; length.parse()?];
            input.read_exact(&mut push)?;
            let new_commit_id =
                push.split(|&byte| byte == b' ').nth(1).context("a push has no command")?;
            *reference = format!("{} refs/heads/main", str::from_utf8(new_commit_id)?);
            pushes.send(push)?;
            ("result", vec!["unpack ok".into(), "ok refs/heads/main".into()])
        }
    };
    let body: String = lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect();
    let headers =
        format!("HTTP/1.0 200 OK\r\nContent-Type: application/x-git-{service}-pack-{kind}");
    Ok(socket.write_all(format!("{headers}\r\n\r\n{body}0000").as_bytes())?)
}
