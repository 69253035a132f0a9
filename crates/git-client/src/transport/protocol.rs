//! Fetches and pushes one branch, using version 0 of the Git protocol, which every server supports.
//! See `man gitprotocol-pack`.

use std::io::Write;
use std::path::Path;

use tempfile::{SpooledTempFile, spooled_tempfile_in};

use super::Remote;
use super::pkt_line::{FLUSH, PktLineStream, encode_line, parse_payload_len};
use crate::error::sanitize_server_text;
use crate::object::ObjectId;
use crate::{Error, Result};

/// A pack below this size stays in memory, so that a full disk does not prevent a rebase.
const MAX_IN_MEMORY_PACK_BYTES: usize = 4 << 20;
/// The maximum retained size of a push's status report, and of the output of the server's hooks.
const MAX_REPORT_BYTES: usize = 16 << 10;
const DATA_BAND: u8 = 1;
const PROGRESS_BAND: u8 = 2;
const ERROR_BAND: u8 = 3;

/// The branch's tip and the capabilities, from the server's ref advertisement.
#[derive(Default)]
struct Advertisement {
    tip: Option<ObjectId>,
    capabilities: String,
}

impl Advertisement {
    async fn read(stream: &mut PktLineStream<'_>, reference: &str) -> Result<Self> {
        let mut advertisement = Self::default();
        let mut in_preamble = false;
        loop {
            let Some(line) = stream.read_line().await? else {
                if std::mem::take(&mut in_preamble) {
                    continue;
                }
                return Ok(advertisement);
            };
            let line = String::from_utf8_lossy(line);
            in_preamble |= line.starts_with("# service=");
            let line = line.trim_end_matches('\n');
            let (line, capabilities) = line.split_once('\0').unwrap_or((line, ""));
            if advertisement.capabilities.is_empty() {
                capabilities.clone_into(&mut advertisement.capabilities);
            }
            if advertisement.has_capability("object-format=sha256") {
                return Err(Error::connection(
                    "the repository uses the SHA-256 object format, expected SHA-1",
                ));
            }
            if let Some((id, _)) = line.split_once(' ').filter(|(_, name)| *name == reference) {
                advertisement.tip =
                    Some(ObjectId::from_hex(id.as_bytes()).ok_or_else(|| Error::malformed("id"))?);
            }
        }
    }

    fn has_capability(&self, capability: &str) -> bool {
        self.capabilities.split(' ').any(|advertised| advertised == capability)
    }

    /// Returns the `requested` capabilities that the server supports, each preceded by a space.
    fn select_capabilities(&self, requested: &[&str]) -> String {
        requested
            .iter()
            .filter(|name| self.has_capability(name))
            .flat_map(|name| [" ", name])
            .collect()
    }

    fn require_capability(&self, capability: &str) -> Result<()> {
        let to_error =
            || Error::Connection(format!("the server lacks Git's {capability} capability"));
        self.has_capability(capability).then_some(()).ok_or_else(to_error)
    }
}

#[derive(Clone, Copy)]
pub struct FetchRequest {
    /// The number of commits to fetch, counted from the tip.
    pub depth: usize,
    /// A commit whose history and files the server may omit.
    pub have: Option<ObjectId>,
}

pub struct FetchedPack {
    pub tip: ObjectId,
    pub pack: SpooledTempFile,
}

/// Fetches the branch, or returns `None` if it does not exist. A large pack is spooled to an
/// unnamed temporary file in `dir`.
pub async fn fetch(
    remote: &Remote,
    request: FetchRequest,
    dir: &Path,
) -> Result<Option<FetchedPack>> {
    let mut stream = remote.open("git-upload-pack").await?;
    let advertisement = Advertisement::read(&mut stream, &remote.reference).await?;
    let Some(tip) = advertisement.tip else {
        stream.close().await;
        return Ok(None);
    };
    advertisement.require_capability("side-band-64k")?;
    advertisement.require_capability("shallow")?;
    let capabilities = advertisement.select_capabilities(&[
        "multi_ack",
        "multi_ack_detailed",
        "side-band-64k",
        "ofs-delta",
        "shallow",
        "no-progress",
    ]);
    let lines = [
        encode_line(&format!("want {tip}{capabilities}\n")),
        encode_line(&format!("deepen {}\n", request.depth)),
        FLUSH.into(),
        request.have.map(|id| encode_line(&format!("have {id}\n"))).unwrap_or_default(),
        encode_line("done\n"),
    ];
    stream.send_request(lines.concat().into()).await?;

    let (mut pack, mut has_pack_data) = (spooled_tempfile_in(MAX_IN_MEMORY_PACK_BYTES, dir), false);
    loop {
        match stream.read_line().await? {
            Some([DATA_BAND, data @ ..]) => {
                pack.write_all(data)?;
                has_pack_data = true;
            }
            Some([ERROR_BAND, reason @ ..]) => {
                return Err(Error::from_server_text("the fetch failed", reason));
            }
            None if has_pack_data => return Ok(Some(FetchedPack { tip, pack })),
            // Progress, the shallow boundary and acknowledgements are ignored, because missing
            // objects are detected in the pack.
            _ => {}
        }
    }
}

/// A `git-receive-pack` session whose ref advertisement has been read.
pub struct PushSession<'a> {
    stream: PktLineStream<'a>,
    advertisement: Advertisement,
    reference: &'a str,
}

impl<'a> PushSession<'a> {
    pub async fn open(remote: &'a Remote) -> Result<Self> {
        let mut stream = remote.open("git-receive-pack").await?;
        let advertisement = Advertisement::read(&mut stream, &remote.reference).await?;
        advertisement.require_capability("report-status")?;
        Ok(Self { stream, advertisement, reference: &remote.reference })
    }

    pub fn tip(&self) -> Option<ObjectId> {
        self.advertisement.tip
    }

    pub fn accepts_thin_packs(&self) -> bool {
        !self.advertisement.has_capability("no-thin")
    }

    pub async fn close(self) {
        self.stream.close().await;
    }

    /// Updates the branch to `new_tip`, a descendant of `tip`. The server rejects the update if the
    /// tip has changed since the advertisement.
    pub async fn send(mut self, new_tip: ObjectId, mut pack: Vec<u8>) -> Result<()> {
        let capabilities =
            self.advertisement.select_capabilities(&["report-status", "side-band-64k", "quiet"]);
        let old_tip = self.tip().unwrap_or_default();
        let command =
            encode_line(&format!("{old_tip} {new_tip} {}\0{capabilities}", self.reference)) + FLUSH;
        pack.splice(..0, command.into_bytes());
        self.stream.send_request(pack).await?;

        let has_side_band = self.advertisement.has_capability("side-band-64k");
        let (mut report, mut server_messages) = (Vec::new(), Vec::new());
        let end_error = loop {
            let (buffer, data) = match self.stream.read_line().await {
                Ok(Some(data)) if !has_side_band => {
                    (&mut report, encode_line(&String::from_utf8_lossy(data)).into())
                }
                Ok(Some([DATA_BAND, data @ ..])) => (&mut report, data.to_vec()),
                Ok(Some([PROGRESS_BAND | ERROR_BAND, text @ ..])) => {
                    (&mut server_messages, text.to_vec())
                }
                Ok(Some(_)) => continue,
                Ok(None) => break Error::malformed("push status report"),
                Err(error) => break error,
            };
            buffer.extend(data.iter().take(MAX_REPORT_BYTES - buffer.len()));
        };
        let reason = match parse_ref_status(&report, self.reference) {
            Some(Ok(())) => return Ok(()),
            Some(Err(reason)) if server_messages.is_empty() => reason.to_vec(),
            Some(Err(reason)) => [reason.trim_ascii(), b": ", &server_messages].concat(),
            None if server_messages.is_empty() => return Err(end_error),
            None => server_messages,
        };
        Err(Error::Rejected(sanitize_server_text(&reason)))
    }
}

/// Returns the status of `reference` in a push's `report`, or `None` if the report ends before that
/// status.
fn parse_ref_status<'a>(mut report: &'a [u8], reference: &str) -> Option<Result<(), &'a [u8]>> {
    let (ok_line, rejection_prefix) = (format!("ok {reference}"), format!("ng {reference} "));
    loop {
        let length = parse_payload_len(report.split_off(..4)?.try_into().ok()?).ok()??;
        let line = report.split_off(..length)?.trim_ascii_end();
        if line == ok_line.as_bytes() {
            return Some(Ok(()));
        }
        let unpack_error = line.strip_prefix(b"unpack ").filter(|outcome| outcome != b"ok");
        if let Some(reason) = unpack_error.or(line.strip_prefix(rejection_prefix.as_bytes())) {
            return Some(Err(reason));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn push_succeeds_only_on_ok_status_for_the_branch() {
        let parse_report = |lines: &[&str]| {
            let report = lines.iter().map(|text| encode_line(text)).collect::<String>() + FLUSH;
            parse_ref_status(report.as_bytes(), "refs/heads/a")
                .map(|status| status.map_err(sanitize_server_text))
        };
        assert_eq!(parse_report(&["unpack ok\n", "ok refs/heads/a\n"]), Some(Ok(())));
        assert_eq!(
            parse_report(&["unpack ok\n", "ng refs/heads/a hook declined\n"]),
            Some(Err("hook declined".into()))
        );
        assert_eq!(
            parse_report(&["unpack failed\n", "ok refs/heads/a\n"]),
            Some(Err("failed".into()))
        );
        assert_eq!(parse_report(&["unpack ok\n", "ok refs/heads/ab\n"]), None);
        assert_eq!(parse_report(&[]), None);
    }
}
