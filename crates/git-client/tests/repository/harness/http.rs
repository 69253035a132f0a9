//! An HTTP server in front of `git http-backend`, into which a test can inject faults.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Server, build_git_command, run_with_stdin, spawn_listener};

pub struct Request {
    /// The request line and the headers.
    pub head: String,
    pub body: Vec<u8>,
    root: PathBuf,
}

impl Request {
    pub fn is_push(&self) -> bool {
        self.head.starts_with("POST /r.git/git-receive-pack")
    }

    /// Forwards the request to `git http-backend`, and returns the raw HTTP response.
    pub fn forward(&self) -> Result<Vec<u8>> {
        let mut request_line_parts = self.head.split(' ');
        let (method, target) =
            request_line_parts.next().zip(request_line_parts.next()).context("no request line")?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let content_type = self.head.lines().find_map(|line| line.strip_prefix("content-type: "));
        let mut backend = build_git_command(&self.root);
        backend.arg("http-backend").env("GIT_PROJECT_ROOT", &self.root).envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REQUEST_METHOD", method),
            ("PATH_INFO", path),
            ("QUERY_STRING", query),
            ("CONTENT_TYPE", content_type.unwrap_or_default()),
        ]);
        Ok([b"HTTP/1.0 200 OK\r\n".to_vec(), run_with_stdin(&mut backend, &self.body)?].concat())
    }
}

impl Server {
    /// Starts an HTTP server and returns the repository's URL. `respond` returns the raw HTTP
    /// response to each request.
    pub fn serve_http(
        &self,
        mut respond: impl FnMut(&Request) -> Result<Vec<u8>> + Send + 'static,
    ) -> Result<String> {
        let root = self.dir.path().to_owned();
        let address = spawn_listener(move |mut socket| {
            let (mut input, mut head) = (BufReader::new(&socket), String::new());
            while input.read_line(&mut head)? > 2 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.unwrap_or("0").parse()?];
            input.read_exact(&mut body)?;
            Ok(socket.write_all(&respond(&Request { head, body, root: root.clone() })?)?)
        })?;
        Ok(format!("http://{address}/r.git"))
    }
}
