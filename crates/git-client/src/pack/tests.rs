//! Seeded property tests that pass mutated input to the pack reader and the delta decoder.

use std::io::{Cursor, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::{MAX_OBJECT_BYTES, OFS_DELTA, PackReader, REF_DELTA, SIGNATURE, delta};
use crate::Error;
use crate::object::tree::UnchangedRanges;
use crate::object::{ObjectId, ObjectKind};

/// Three versions of a blob that differ in the last byte.
const VERSIONS: [&[u8]; 3] =
    [b"the blob at version 1", b"the blob at version 2", b"the blob at version 3"];

#[derive(Clone, Debug)]
enum Mutation {
    Replace(Index, u8),
    /// Inserts a run of one byte, which can form an overlong varint.
    Insert(Index, u8, usize),
    Remove(Index),
    Truncate(Index),
}

fn arbitrary_mutations() -> impl Strategy<Value = Vec<Mutation>> {
    let mutation = prop_oneof![
        6 => any::<(Index, u8)>().prop_map(|(index, byte)| Mutation::Replace(index, byte)),
        2 => (any::<(Index, u8)>(), 1..12_usize)
            .prop_map(|((index, byte), count)| Mutation::Insert(index, byte, count)),
        2 => any::<Index>().prop_map(Mutation::Remove),
        1 => any::<Index>().prop_map(Mutation::Truncate),
    ];
    vec(mutation, 1..4)
}

fn apply_mutations(mut bytes: Vec<u8>, mutations: &[Mutation]) -> Vec<u8> {
    for mutation in mutations {
        let len = bytes.len();
        match *mutation {
            _ if len == 0 => break,
            Mutation::Replace(index, byte) => bytes[index.index(len)] = byte,
            Mutation::Insert(index, byte, count) => {
                let offset = index.index(len);
                bytes.splice(offset..offset, vec![byte; count]);
            }
            Mutation::Remove(index) => drop(bytes.remove(index.index(len))),
            Mutation::Truncate(index) => bytes.truncate(index.index(len)),
        }
    }
    bytes
}

/// Encodes `version` as a delta against any item of `VERSIONS`.
fn encode_delta(version: &[u8]) -> Vec<u8> {
    let previous_len = version.len();
    delta::encode(version, UnchangedRanges { prefix: previous_len - 1, suffix: 0, previous_len })
}

fn encode_entry(type_number: u8, base: &[u8], data: &[u8]) -> Vec<u8> {
    let mut header = vec![0x80 | type_number << 4 | data.len() as u8 & 0xf];
    delta::write_size(data.len() >> 4, &mut header);
    header.extend(base);
    let mut encoder = ZlibEncoder::new(header, Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// Builds a pack of `VERSIONS`: a `REF_DELTA` that precedes its base, a complete blob, and an
/// `OFS_DELTA` with the instructions `offset_delta`. The reader ignores the trailing checksum, so
/// the pack has none.
fn build_pack(offset_delta: &[u8]) -> Vec<u8> {
    let second_id = ObjectId::compute(ObjectKind::Blob, VERSIONS[1]);
    let blob = encode_entry(ObjectKind::Blob as u8, &[], VERSIONS[0]);
    [
        SIGNATURE.as_slice(),
        &3_u32.to_be_bytes(),
        &encode_entry(REF_DELTA, &second_id.0, &encode_delta(VERSIONS[2])),
        &blob,
        &encode_entry(OFS_DELTA, &[blob.len() as u8], offset_delta),
    ]
    .concat()
}

/// Returns how many items of `VERSIONS` are in `pack`, and asserts that each has the right content.
fn count_readable_versions(pack: Vec<u8>) -> Result<usize, Error> {
    let mut reader = PackReader::index(Cursor::new(pack))?;
    let mut version_count = 0;
    for version in VERSIONS {
        let id = ObjectId::compute(ObjectKind::Blob, version);
        if let Some(data) = reader.read_object(id, ObjectKind::Blob)? {
            assert_eq!(*data, version);
            version_count += 1;
        }
    }
    Ok(version_count)
}

#[test]
fn resolves_ref_and_offset_deltas_in_unmodified_pack() {
    assert_eq!(count_readable_versions(build_pack(&encode_delta(VERSIONS[1]))).unwrap(), 3);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn mutated_pack_fails_or_yields_correct_objects(mutations in arbitrary_mutations()) {
        let pack = apply_mutations(build_pack(&encode_delta(VERSIONS[1])), &mutations);
        let result = count_readable_versions(pack);
        prop_assert!(matches!(result, Ok(_) | Err(Error::Connection(_))), "{result:?}");
    }

    /// Mutates the delta before compression, so that the zlib checksum does not reject it first.
    #[test]
    fn pack_with_mutated_delta_fails_or_yields_correct_objects(mutations in arbitrary_mutations()) {
        let delta = apply_mutations(encode_delta(VERSIONS[1]), &mutations);
        let result = count_readable_versions(build_pack(&delta));
        prop_assert!(matches!(result, Ok(1 | 3) | Err(Error::Connection(_))), "{result:?}");
    }

    #[test]
    fn mutated_delta_fails_or_yields_declared_size(mutations in arbitrary_mutations()) {
        let delta = apply_mutations(encode_delta(VERSIONS[1]), &mutations);
        let declared_size = delta::read_result_size(&delta);
        prop_assume!(declared_size.is_none_or(|size| size <= MAX_OBJECT_BYTES));
        let result_size = delta::apply(VERSIONS[0], &delta).map(|result| result.len());
        prop_assert!(result_size.is_none() || result_size == declared_size);
    }
}
