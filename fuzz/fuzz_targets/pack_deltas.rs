//! Builds a pack from a list of entries, and compares the pack reader with a reference decoder.
//!
//! zlib's checksum rejects most mutations of a raw pack before they reach the delta decoder, so
//! this target compresses the entries itself. The first input byte rotates the order of the
//! entries, which puts deltas before their bases. Each entry is a flags byte, the index of its
//! base, a length byte and the data. Bits 0 and 1 of the flags select the object kind.

#![no_main]

mod git_client;

use std::io::{Cursor, Write};

use flate2::{Compression, write::ZlibEncoder};
use git_client::{Error, OBJECT_KINDS, Result, journal_offset, object, pack::PackReader};
use libfuzzer_sys::fuzz_target;
use object::{ObjectId, ObjectKind};

/// The entry's data is a delta against an earlier entry.
const DELTA_FLAG: u8 = 1 << 2;
/// The delta identifies its base by offset, if the base precedes the delta in the pack.
const OFFSET_FLAG: u8 = 1 << 3;
/// The target prepends the correct base size and result size to the delta.
const HEADER_FLAG: u8 = 1 << 4;

const MAX_ENTRY_COUNT: usize = 16;
/// Inputs with a larger delta result are skipped, because they are slow to hash.
const MAX_RESULT_BYTES: usize = 128 << 10;

struct Entry {
    flags: u8,
    kind: ObjectKind,
    base_index: Option<usize>,
    data: Vec<u8>,
    /// The expected object, or `None` if the delta is malformed.
    content: Option<Vec<u8>>,
}

impl Entry {
    fn compute_id(&self) -> ObjectId {
        ObjectId::compute(self.kind, self.content.as_deref().unwrap_or_default())
    }
}

fuzz_target!(|input: &[u8]| {
    let Some((&rotation, input)) = input.split_first() else { return };
    let Some(entries) = parse_entries(input) else { return };
    let result = PackReader::index(Cursor::new(encode_pack(&entries, rotation.into())));
    if entries.iter().any(|entry| entry.content.is_none()) {
        return assert!(matches!(result, Err(Error::Connection(_))), "accepted a malformed delta");
    }
    let mut reader = result.expect("the pack is valid");
    for entry in &entries {
        let actual = reader.read_object(entry.compute_id(), entry.kind).expect("the pack is valid");
        assert_eq!(actual.as_deref(), entry.content.as_ref());
    }
});

/// Parses entries up to the first malformed delta. Returns `None` above `MAX_RESULT_BYTES`.
fn parse_entries(mut input: &[u8]) -> Option<Vec<Entry>> {
    let mut entries = Vec::<Entry>::new();
    while entries.len() < MAX_ENTRY_COUNT
        && entries.last().is_none_or(|entry| entry.content.is_some())
        && let Some(&[flags, base_index, length]) = input.split_off(..3)
        && let Some(data) = input.split_off(..usize::from(length))
    {
        let mut data = data.to_vec();
        if flags & DELTA_FLAG == 0 || entries.is_empty() {
            let (kind, content) = (OBJECT_KINDS[usize::from(flags & 3)], Some(data.clone()));
            entries.push(Entry { flags, kind, base_index: None, data, content });
            continue;
        }
        let base_index = usize::from(base_index) % entries.len();
        let (kind, base) = (entries[base_index].kind, entries[base_index].content.as_ref()?);
        if flags & HEADER_FLAG != 0 {
            let result_len = run_instructions(base, &data).map_or(0, |parts| sum_lengths(&parts));
            data = [encode_varint(base.len()), encode_varint(result_len), data].concat();
        }
        let mut instructions = data.as_slice();
        let sizes = decode_varint(&mut instructions).zip(decode_varint(&mut instructions));
        if sizes.is_some_and(|(_, result_len)| result_len > MAX_RESULT_BYTES) {
            return None;
        }
        let content = run_instructions(base, instructions)
            .filter(|parts| sizes == Some((base.len(), sum_lengths(parts))))
            .map(|parts| parts.concat());
        entries.push(Entry { flags, kind, base_index: Some(base_index), data, content });
    }
    Some(entries)
}

/// Returns the output of each delta instruction, as `man gitformat-pack` specifies it.
fn run_instructions<'a>(base: &'a [u8], mut instructions: &'a [u8]) -> Option<Vec<&'a [u8]>> {
    let mut parts = Vec::new();
    while let Some(&opcode) = instructions.split_off_first() {
        parts.push(match opcode {
            0 => return None,
            1..0x80 => instructions.split_off(..usize::from(opcode))?,
            _ => {
                let mut operands = [0; 7];
                for (bit, operand) in operands.iter_mut().enumerate() {
                    if opcode & (1 << bit) != 0 {
                        *operand = *instructions.split_off_first()?;
                    }
                }
                let [offset, length] = [&operands[..4], &operands[4..]].map(|bytes| {
                    bytes.iter().rfold(0, |number, &byte| number * 256 + usize::from(byte))
                });
                base.get(offset..offset + if length == 0 { 0x10000 } else { length })?
            }
        });
    }
    Some(parts)
}

fn sum_lengths(parts: &[&[u8]]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// Decodes a little-endian base-128 varint of at most 8 bytes.
fn decode_varint(input: &mut &[u8]) -> Option<usize> {
    let length = input.iter().take(8).position(|&byte| byte < 0x80)? + 1;
    let bytes = input.split_off(..length)?;
    Some(bytes.iter().rfold(0, |number, &byte| number * 128 + usize::from(byte & 0x7f)))
}

fn encode_varint(number: usize) -> Vec<u8> {
    match number {
        ..0x80 => vec![number as u8],
        _ => [vec![number as u8 | 0x80], encode_varint(number >> 7)].concat(),
    }
}

/// Encodes the distance from an `OFS_DELTA` entry to its base.
fn encode_distance(mut distance: usize) -> Vec<u8> {
    let mut bytes = vec![distance as u8 & 0x7f];
    while distance >= 0x80 {
        distance = (distance >> 7) - 1;
        bytes.insert(0, distance as u8 | 0x80);
    }
    bytes
}

fn encode_pack(entries: &[Entry], rotation: usize) -> Vec<u8> {
    let mut pack = [b"PACK\0\0\0\x02".as_slice(), &(entries.len() as u32).to_be_bytes()].concat();
    let mut offsets = vec![None; entries.len()];
    for index in (0..entries.len()).map(|index| (index + rotation) % entries.len()) {
        let entry = &entries[index];
        let (type_number, base) = match entry.base_index {
            None => (entry.kind as u8, Vec::new()),
            Some(base_index) => match offsets[base_index] {
                Some(offset) if entry.flags & OFFSET_FLAG != 0 => {
                    (6, encode_distance(pack.len() - offset))
                }
                _ => (7, entries[base_index].compute_id().0.to_vec()),
            },
        };
        offsets[index] = Some(pack.len());
        pack.push(0x80 | type_number << 4 | entry.data.len() as u8 & 0xf);
        pack.extend(encode_varint(entry.data.len() >> 4));
        pack.extend(base);
        let mut encoder = ZlibEncoder::new(pack, Compression::none());
        encoder.write_all(&entry.data).expect("a Vec accepts any write");
        pack = encoder.finish().expect("a Vec accepts any write");
    }
    pack
}
