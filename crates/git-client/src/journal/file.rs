//! The journal file: an append-only sequence of checksummed records. `docs/audit-storage.md`
//! specifies the format.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::record::{FRAME_HEADER_LEN, FieldReader, MAX_RECORD_BYTES, Record, Tag};
use crate::journal_offset::{FIRST_RECORD_OFFSET, JournalOffset};
use crate::{Error, Result};

const HEADER_PREFIX: &[u8] = b"palisade journal ";
const HEADER: &[u8] = b"palisade journal 1\n";
const _: () = assert!(HEADER.len() as u64 == FIRST_RECORD_OFFSET);

/// A handle on the journal file. A cloned handle reads only the records that existed when it was
/// cloned, and must not append.
#[derive(Clone)]
pub struct Journal {
    file: Arc<File>,
    end: u64,
}

impl Journal {
    /// Opens or creates the file at `path`. The file may end in a torn record until `truncate` is
    /// called.
    pub fn open(path: &Path) -> Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut header = Vec::new();
        (&file).take(FIRST_RECORD_OFFSET).read_to_end(&mut header)?;
        if header != HEADER {
            // A power failure may leave a new file truncated or zero-filled.
            if !HEADER.starts_with(&header) && header.iter().any(|&byte| byte != 0) {
                let message =
                    "another version of Palisade wrote the file; expected format version 1";
                return Err(match header.starts_with(HEADER_PREFIX) {
                    true => io::Error::other(message).into(),
                    false => Error::corrupt_journal(),
                });
            }
            file.write_all_at(HEADER, 0)?;
        }
        Ok(Self { end: file.metadata()?.len(), file: Arc::new(file) })
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn truncate(&mut self, end: u64) -> Result<()> {
        self.file.set_len(end)?;
        self.end = end;
        Ok(())
    }

    /// Appends `record` and returns its offset. A failed write is rolled back.
    pub fn append(&mut self, record: &Record) -> Result<JournalOffset> {
        let start = self.end;
        if let Err(error) = self.file.write_all_at(record.as_bytes(), start) {
            self.truncate(start)?;
            return Err(error.into());
        }
        self.end += record.as_bytes().len() as u64;
        Ok(JournalOffset(start))
    }

    pub fn flush(&self) -> Result<()> {
        Ok(self.file.sync_data()?)
    }

    /// Reads the length-prefixed file content at `offset`.
    pub fn read_content(&self, offset: JournalOffset) -> Result<Vec<u8>> {
        let mut length = [0; 4];
        self.file.read_exact_at(&mut length, offset.0)?;
        let mut content = vec![0; u32::from_le_bytes(length) as usize];
        self.file.read_exact_at(&mut content, offset.0 + 4)?;
        Ok(content)
    }

    /// Reads the record at `offset` and passes its fields to `parse`.
    pub fn read_record<T>(
        &self,
        offset: JournalOffset,
        parse: impl FnOnce(FieldReader) -> Result<T>,
    ) -> Result<T> {
        let record =
            self.create_reader(offset.0, 0).next_valid()?.ok_or_else(Error::corrupt_journal)?.1;
        parse(record.read_fields(offset))
    }

    pub fn read_records(&self, start_offset: u64) -> RecordReader {
        self.create_reader(start_offset, 64 << 10)
    }

    fn create_reader(&self, start_offset: u64, capacity: usize) -> RecordReader {
        let cursor = FileCursor { file: self.file.clone(), offset: start_offset };
        let input = BufReader::with_capacity(capacity, cursor);
        RecordReader { input, next_offset: start_offset, end: self.end }
    }
}

/// A sequential reader of journal records.
pub struct RecordReader {
    input: BufReader<FileCursor>,
    /// The offset of the next record to read.
    pub next_offset: u64,
    end: u64,
}

impl RecordReader {
    /// Returns the next record, or `None` at the end of the journal and at a record that is torn or
    /// fails its checksum.
    pub fn next_valid(&mut self) -> Result<Option<(JournalOffset, Record)>> {
        let Some(remaining_len) = self.end.checked_sub(self.next_offset + FRAME_HEADER_LEN as u64)
        else {
            return Ok(None);
        };
        let mut length = [0; 4];
        self.input.read_exact(&mut length)?;
        let size = u32::from_le_bytes(length) as usize;
        if size as u64 > remaining_len || size > MAX_RECORD_BYTES {
            return Ok(None);
        }
        let mut bytes = vec![0; FRAME_HEADER_LEN + size];
        bytes[..4].copy_from_slice(&length);
        self.input.read_exact(&mut bytes[4..])?;
        let Some(record) = Record::from_bytes(bytes) else { return Ok(None) };
        let offset = JournalOffset(self.next_offset);
        self.next_offset += (FRAME_HEADER_LEN + size) as u64;
        Ok(Some((offset, record)))
    }

    /// Returns the next commit record, skipping other tags. An invalid record is an error.
    pub fn next_commit(&mut self) -> Result<Option<(JournalOffset, Record)>> {
        while self.next_offset < self.end {
            let (offset, record) = self.next_valid()?.ok_or_else(Error::corrupt_journal)?;
            if record.has_tag(Tag::Commit) {
                return Ok(Some((offset, record)));
            }
        }
        Ok(None)
    }
}

/// Reads a shared file at an independent offset.
struct FileCursor {
    file: Arc<File>,
    offset: u64,
}

impl Read for FileCursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
