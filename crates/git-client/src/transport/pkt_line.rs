//! A session with a Git service, framed as pkt-lines. See `man gitprotocol-common`.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::Instant;

use super::http;
use super::socket::{InputStream, STEP_TIMEOUT, get_response_timeout, with_timeout};
use crate::{Error, Result};

pub const FLUSH: &str = "0000";
const MAX_RECEIVED_BYTES: usize = 2 << 30;
/// Ends a session in which the server sends keepalives but makes no progress.
const SESSION_TIMEOUT: Duration = Duration::from_secs(20 * 60);

pub fn encode_line(text: &str) -> String {
    format!("{:04x}{text}", text.len() + 4)
}

/// Parses a pkt-line's length `prefix`, and returns the payload length, or `None` for a flush
/// packet.
pub fn parse_payload_len(prefix: [u8; 4]) -> Result<Option<usize>> {
    let mut length = [0; 2];
    match hex::decode_to_slice(prefix, &mut length).map(|()| u16::from_be_bytes(length)) {
        Ok(0) => Ok(None),
        Ok(length @ 4..) => Ok(Some(usize::from(length) - 4)),
        _ => {
            Err(Error::connection("the server response is not in the Git protocol; check the URL"))
        }
    }
}

enum Output<'a> {
    Stream(Pin<Box<dyn AsyncWrite + Send>>),
    Http(http::Service<'a>),
}

pub struct PktLineStream<'a> {
    input: BufReader<InputStream>,
    output: Output<'a>,
    line: Vec<u8>,
    read_timeout: Duration,
    received_bytes: usize,
    deadline: Instant,
}

impl<'a> PktLineStream<'a> {
    pub fn from_duplex(
        input: impl AsyncRead + Send + 'static,
        output: impl AsyncWrite + Send + 'static,
    ) -> Self {
        Self::new(Box::pin(input), Output::Stream(Box::pin(output)))
    }

    pub fn from_http(input: InputStream, service: http::Service<'a>) -> Self {
        Self::new(input, Output::Http(service))
    }

    fn new(input: InputStream, output: Output<'a>) -> Self {
        let (input, deadline) = (BufReader::new(input), Instant::now() + SESSION_TIMEOUT);
        Self {
            input,
            output,
            line: Vec::new(),
            read_timeout: STEP_TIMEOUT,
            received_bytes: 0,
            deadline,
        }
    }

    /// Reads the next payload, or `None` for a flush packet.
    pub async fn read_line(&mut self) -> Result<Option<&[u8]>> {
        if self.received_bytes > MAX_RECEIVED_BYTES || Instant::now() > self.deadline {
            return Err(Error::connection("the server's response exceeds 2 GiB or 20 minutes"));
        }
        let is_flush = with_timeout(self.read_timeout, "waiting for the server", async {
            let mut prefix = [0; 4];
            self.input.read_exact(&mut prefix).await.map_err(to_connection_error)?;
            let length = parse_payload_len(prefix)?;
            self.line.resize(length.unwrap_or(0), 0);
            self.received_bytes +=
                4 + self.input.read_exact(&mut self.line).await.map_err(to_connection_error)?;
            Ok(length.is_none())
        })
        .await?;
        match self.line.strip_prefix(b"ERR ") {
            Some(reason) => Err(Error::from_server_text("the server reported an error", reason)),
            None => Ok((!is_flush).then_some(&self.line)),
        }
    }

    pub async fn send(&mut self, bytes: Vec<u8>) -> Result<()> {
        with_timeout(get_response_timeout(bytes.len()), "sending to the server", async {
            match &mut self.output {
                Output::Stream(stream) => {
                    stream.write_all(&bytes).await.map_err(to_connection_error)?;
                    stream.flush().await.map_err(to_connection_error)
                }
                Output::Http(service) => {
                    self.input = BufReader::new(service.post(bytes).await?);
                    Ok(())
                }
            }
        })
        .await
    }

    /// Sends the single request that follows the ref advertisement, and extends the read timeout
    /// for the response.
    pub async fn send_request(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.read_timeout = get_response_timeout(bytes.len());
        self.send(bytes).await
    }

    /// Sends a flush packet in place of a request, so that the server does not log a broken
    /// connection.
    pub async fn close(mut self) {
        if matches!(self.output, Output::Stream(_)) && self.send(FLUSH.into()).await.is_ok() {
            let _ = tokio::time::timeout(Duration::from_secs(1), self.input.read_u8()).await;
        }
    }
}

fn to_connection_error(error: io::Error) -> Error {
    Error::Connection(match error.kind() {
        io::ErrorKind::UnexpectedEof => "the server closed the connection".into(),
        _ => format!("the connection ended: {error}"),
    })
}
