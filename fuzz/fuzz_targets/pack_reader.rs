//! Indexes arbitrary bytes as a pack, and reads one object.
//!
//! The input is a pack whose trailing checksum, which the reader ignores, is replaced by the ID of
//! the object to read. The reader must report a protocol error or return content with that ID.

#![no_main]

mod git_client;

use std::io::Cursor;

use git_client::{Error, OBJECT_KINDS, Result, journal_offset, object, pack::PackReader};
use libfuzzer_sys::fuzz_target;
use object::ObjectId;

fuzz_target!(|input: &[u8]| {
    let mut reader = match PackReader::index(Cursor::new(input)) {
        Ok(reader) => reader,
        Err(error) => return assert!(matches!(error, Error::Connection(_)), "{error:?}"),
    };
    let id = ObjectId(input.last_chunk().copied().unwrap_or_default());
    let results = OBJECT_KINDS.map(|kind| (kind, reader.read_object(id, kind)));
    let actual_ids: Vec<_> = (results.iter())
        .filter_map(|(kind, result)| {
            Some(ObjectId::compute(*kind, result.as_ref().ok()?.as_ref()?))
        })
        .collect();
    let is_absent = results.iter().all(|(_, result)| matches!(result, Ok(None)));
    assert!(is_absent || actual_ids == [id], "read {actual_ids:?}, expected {id}");
});
