//! Indexes and reads the objects of a fetched pack, with bounded memory.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, BufReader, Read, Seek};
use std::rc::Rc;

use flate2::bufread::ZlibDecoder;

use super::delta::{self, read_byte};
use super::{MAX_OBJECT_BYTES, OFS_DELTA, REF_DELTA, SIGNATURE};
use crate::object::{ObjectId, ObjectKind};
use crate::{Error, Result};

const MAX_OBJECT_COUNT: u32 = 2_000_000;
const MAX_DELTA_CHAIN_LEN: usize = 10_000;
const MAX_CACHE_BYTES: usize = 4 << 20;
/// The estimated memory overhead of a cache entry, in bytes.
const CACHE_OVERHEAD: usize = 128;

type Object = (ObjectKind, Rc<Vec<u8>>);

pub struct PackReader<R> {
    input: BufReader<R>,
    offsets: BTreeMap<ObjectId, u32>,
    cache: Cache,
}

enum EntryKind {
    Base(ObjectKind),
    OfsDelta(u32),
    RefDelta(ObjectId),
}

enum Lookup {
    Found(Object),
    /// The delta chain ends at this object, which is not indexed yet.
    MissingBase(ObjectId),
    TooLarge,
}

impl<R: Read + Seek> PackReader<R> {
    /// Indexes the pack in `input`. Every object's ID is computed from its content, so the pack's
    /// trailing checksum is not verified. Objects over the size limit, and deltas whose base is
    /// outside the pack, are skipped.
    pub fn index(input: R) -> Result<Self> {
        let input = BufReader::new(input);
        let mut reader = Self { input, offsets: BTreeMap::new(), cache: Cache::default() };
        reader.scan_entries().map_err(convert_read_error)?;
        Ok(reader)
    }

    pub fn read_object(&mut self, id: ObjectId, kind: ObjectKind) -> Result<Option<Rc<Vec<u8>>>> {
        let Some(&offset) = self.offsets.get(&id) else { return Ok(None) };
        match self.resolve_entry(offset).map_err(convert_read_error)? {
            Lookup::Found((actual_kind, data)) if actual_kind == kind => Ok(Some(data)),
            _ => Err(Error::malformed("pack")),
        }
    }

    fn scan_entries(&mut self) -> io::Result<()> {
        self.input.rewind()?;
        let (mut signature, mut object_count) = ([0; 8], [0; 4]);
        self.input.read_exact(&mut signature)?;
        self.input.read_exact(&mut object_count)?;
        let object_count = u32::from_be_bytes(object_count);
        if signature != *SIGNATURE {
            return Err(invalid_data_error());
        }
        if object_count > MAX_OBJECT_COUNT {
            return Err(io::Error::other(format!(
                "the object count is {object_count}, expected at most {MAX_OBJECT_COUNT}"
            )));
        }
        let mut pending_deltas = HashMap::<ObjectId, Vec<u32>>::new();
        let mut next_offset = self.get_position()?;
        for _ in 0..object_count {
            let mut ready = vec![next_offset];
            self.seek(next_offset)?;
            let (entry_kind, size) = self.read_header(next_offset)?;
            if let (EntryKind::Base(kind), Some(data)) = (entry_kind, self.inflate(size)?) {
                self.cache.insert(next_offset, (kind, Rc::new(data)));
            }
            next_offset = self.get_position()?;
            while let Some(offset) = ready.pop() {
                match self.resolve_entry(offset)? {
                    Lookup::Found((kind, data)) => {
                        let id = ObjectId::compute(kind, &data);
                        self.offsets.entry(id).or_insert(offset);
                        ready.extend(pending_deltas.remove(&id).unwrap_or_default());
                    }
                    Lookup::MissingBase(base) => {
                        pending_deltas.entry(base).or_default().push(offset)
                    }
                    Lookup::TooLarge => {}
                }
            }
        }
        Ok(())
    }

    fn resolve_entry(&mut self, mut offset: u32) -> io::Result<Lookup> {
        let mut chain = Vec::new();
        let (kind, mut data) = loop {
            if let Some(object) = self.cache.objects.get(&offset) {
                break object.clone();
            }
            self.seek(offset)?;
            let (entry_kind, size) = self.read_header(offset)?;
            if size > MAX_OBJECT_BYTES {
                return Ok(Lookup::TooLarge);
            }
            let base = match entry_kind {
                EntryKind::Base(kind) => {
                    let data = Rc::new(self.inflate(size)?.ok_or_else(invalid_data_error)?);
                    break self.cache.insert(offset, (kind, data));
                }
                EntryKind::OfsDelta(base) => base,
                EntryKind::RefDelta(id) => match self.offsets.get(&id) {
                    Some(&base) => base,
                    None => return Ok(Lookup::MissingBase(id)),
                },
            };
            chain.push(std::mem::replace(&mut offset, base));
            if chain.len() > MAX_DELTA_CHAIN_LEN {
                return Err(invalid_data_error());
            }
        };
        for offset in chain.into_iter().rev() {
            self.seek(offset)?;
            let (_, size) = self.read_header(offset)?;
            let delta = self.inflate(size)?.ok_or_else(invalid_data_error)?;
            if delta::read_result_size(&delta).ok_or_else(invalid_data_error)? > MAX_OBJECT_BYTES {
                return Ok(Lookup::TooLarge);
            }
            data = Rc::new(delta::apply(&data, &delta).ok_or_else(invalid_data_error)?);
            self.cache.insert(offset, (kind, data.clone()));
        }
        Ok(Lookup::Found((kind, data)))
    }

    /// Reads the header of the entry at `offset`, which must be the current position of the input.
    fn read_header(&mut self, offset: u32) -> io::Result<(EntryKind, usize)> {
        let first_byte = read_byte(&mut self.input)?;
        let high_size_bits = if first_byte < 0x80 { 0 } else { delta::read_size(&mut self.input)? };
        let entry_kind = match first_byte >> 4 & 7 {
            OFS_DELTA => EntryKind::OfsDelta(
                offset.checked_sub(self.read_base_distance()?).ok_or_else(invalid_data_error)?,
            ),
            REF_DELTA => {
                let mut id = ObjectId::default();
                self.input.read_exact(&mut id.0)?;
                EntryKind::RefDelta(id)
            }
            type_number => {
                let mut kinds =
                    [ObjectKind::Commit, ObjectKind::Tree, ObjectKind::Blob, ObjectKind::Tag]
                        .into_iter();
                EntryKind::Base(
                    kinds.find(|&kind| kind as u8 == type_number).ok_or_else(invalid_data_error)?,
                )
            }
        };
        Ok((entry_kind, high_size_bits << 4 | usize::from(first_byte & 0xf)))
    }

    /// Reads the distance from an `OFS_DELTA` entry to its base: a big-endian base-128 varint, with
    /// 1 added at each continuation.
    fn read_base_distance(&mut self) -> io::Result<u32> {
        let mut distance = 0_u32;
        loop {
            let byte = read_byte(&mut self.input)?;
            distance |= u32::from(byte & 0x7f);
            if byte < 0x80 {
                return Ok(distance);
            }
            distance =
                distance.saturating_add(1).checked_mul(0x80).ok_or_else(invalid_data_error)?;
        }
    }

    /// Consumes an entry's compressed data, and returns the inflated data unless `size` exceeds
    /// `MAX_OBJECT_BYTES`.
    fn inflate(&mut self, size: usize) -> io::Result<Option<Vec<u8>>> {
        let mut stream = ZlibDecoder::new(&mut self.input).take(size as u64 + 1);
        let mut data = (size <= MAX_OBJECT_BYTES).then(|| Vec::with_capacity(size));
        let length = match &mut data {
            Some(data) => stream.read_to_end(data)?,
            None => io::copy(&mut stream, &mut io::sink())? as usize,
        };
        if length == size { Ok(data) } else { Err(invalid_data_error()) }
    }

    fn get_position(&mut self) -> io::Result<u32> {
        self.input.stream_position()?.try_into().map_err(|_| invalid_data_error())
    }

    fn seek(&mut self, offset: u32) -> io::Result<()> {
        // Unlike an absolute seek, a relative seek retains the read buffer when possible.
        let position = self.input.stream_position()?;
        self.input.seek_relative(i64::from(offset) - position as i64)
    }
}

/// A FIFO cache of recently read objects, which usually include a delta's base.
#[derive(Default)]
struct Cache {
    objects: HashMap<u32, Object>,
    order: VecDeque<u32>,
    bytes: usize,
}

impl Cache {
    fn insert(&mut self, offset: u32, object: Object) -> Object {
        while self.bytes > MAX_CACHE_BYTES
            && let Some(oldest) = self.order.pop_front()
        {
            self.bytes -=
                self.objects.remove(&oldest).map_or(0, |evicted| evicted.1.len() + CACHE_OVERHEAD);
        }
        if self.objects.insert(offset, object.clone()).is_none() {
            self.bytes += object.1.len() + CACHE_OVERHEAD;
            self.order.push_back(offset);
        }
        object
    }
}

fn invalid_data_error() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

fn convert_read_error(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(_) => Error::Disk(error),
        None => Error::Connection(format!("cannot read the pack that the server sent: {error}")),
    }
}
