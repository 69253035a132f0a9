//! Builds the pack of one push.

use std::collections::HashSet;

use flate2::{Compress, Compression, FlushCompress, Status};
use sha1::{Digest, Sha1};

use super::{REF_DELTA, SIGNATURE, delta};
use crate::object::tree::HashedTree;
use crate::object::{ObjectId, ObjectKind};

pub struct PackWriter {
    bytes: Vec<u8>,
    entry_count: u32,
    /// The objects in the pack, and the delta bases that the server will append to it. Servers that
    /// validate packs reject duplicate objects.
    object_ids: HashSet<ObjectId>,
    /// Whether a delta's base may be outside the pack.
    allow_thin: bool,
    deflate: Compress,
}

impl PackWriter {
    pub fn new(allow_thin: bool) -> Self {
        Self {
            bytes: [SIGNATURE.as_slice(), &[0; 4]].concat(),
            entry_count: 0,
            object_ids: HashSet::new(),
            allow_thin,
            deflate: Compress::new(Compression::fast(), true),
        }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn add_object(&mut self, id: ObjectId, kind: ObjectKind, data: &[u8]) {
        if self.object_ids.insert(id) {
            self.write_entry(kind as u8, &[], data);
        }
    }

    /// Adds a tree, as a delta if possible. The previous version, if any, must be in this pack or
    /// on the server.
    pub fn add_tree(&mut self, tree: HashedTree) {
        let shared_len = tree.unchanged.prefix + tree.unchanged.suffix;
        if shared_len == 0 || !(self.allow_thin || self.object_ids.contains(&tree.previous_id)) {
            self.add_object(tree.id, ObjectKind::Tree, tree.data);
        } else if self.object_ids.insert(tree.id) {
            self.object_ids.insert(tree.previous_id);
            let delta = delta::encode(tree.data, tree.unchanged);
            self.write_entry(REF_DELTA, &tree.previous_id.0, &delta);
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes[SIGNATURE.len()..][..4].copy_from_slice(&self.entry_count.to_be_bytes());
        let checksum = Sha1::digest(&self.bytes);
        self.bytes.extend(checksum);
        self.bytes
    }

    fn write_entry(&mut self, kind: u8, base: &[u8], data: &[u8]) {
        self.entry_count += 1;
        let first_byte = kind << 4 | data.len() as u8 & 0xf;
        if data.len() < 0x10 {
            self.bytes.push(first_byte);
        } else {
            self.bytes.push(first_byte | 0x80);
            delta::write_size(data.len() >> 4, &mut self.bytes);
        }
        self.bytes.extend(base);
        self.deflate.reset();
        let mut chunk = [0; 4096];
        loop {
            let (total_read, total_written) =
                (self.deflate.total_in() as usize, self.deflate.total_out());
            let status =
                self.deflate.compress(&data[total_read..], &mut chunk, FlushCompress::Finish);
            self.bytes.extend(&chunk[..(self.deflate.total_out() - total_written) as usize]);
            if status.expect("deflate accepts any input") == Status::StreamEnd {
                return;
            }
        }
    }
}
