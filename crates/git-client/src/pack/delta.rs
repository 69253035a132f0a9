//! Delta encoding: an object as a sequence of instructions that copy from a base object or insert
//! new bytes.

use std::io::{self, Read};

use crate::object::tree::UnchangedRanges;

/// The maximum length of one copy instruction in a version 2 pack.
const MAX_COPY_LEN: usize = 0xffff;
const MAX_INSERT_LEN: usize = 0x7f;

pub fn read_byte(input: &mut impl Read) -> io::Result<u8> {
    let mut byte = [0];
    input.read_exact(&mut byte).map(|()| byte[0])
}

/// Writes `size` as a little-endian base-128 varint.
pub fn write_size(mut size: usize, output: &mut Vec<u8>) {
    while size >= 0x80 {
        output.push(size as u8 | 0x80);
        size >>= 7;
    }
    output.push(size as u8);
}

pub fn read_size(input: &mut impl Read) -> io::Result<usize> {
    let mut size = 0;
    for shift in (0..56).step_by(7) {
        let byte = read_byte(input)?;
        size |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(size);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// Encodes `data` as a delta that copies the `unchanged` prefix and suffix from the previous
/// version.
pub fn encode(data: &[u8], unchanged: UnchangedRanges) -> Vec<u8> {
    let UnchangedRanges { prefix, suffix, previous_len } = unchanged;
    let write_copy = |start: usize, end: usize, output: &mut Vec<u8>| {
        for offset in (start..end).step_by(MAX_COPY_LEN) {
            output.push(0b1011_1111);
            output.extend((offset as u32).to_le_bytes());
            output.extend(((end - offset).min(MAX_COPY_LEN) as u16).to_le_bytes());
        }
    };
    let mut output = Vec::with_capacity(128);
    write_size(previous_len, &mut output);
    write_size(data.len(), &mut output);
    write_copy(0, prefix, &mut output);
    for chunk in data[prefix..data.len() - suffix].chunks(MAX_INSERT_LEN) {
        output.push(chunk.len() as u8);
        output.extend(chunk);
    }
    write_copy(previous_len - suffix, previous_len, &mut output);
    output
}

/// Returns the result size that the header of `delta` declares.
pub fn read_result_size(mut delta: &[u8]) -> Option<usize> {
    read_size(&mut delta).and_then(|_| read_size(&mut delta)).ok()
}

/// Applies `delta` to `base`, or returns `None` if `delta` is malformed. The caller must first
/// bound the allocation with `read_result_size`.
pub fn apply(base: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    read_size(&mut delta).ok().filter(|&size| size == base.len())?;
    let size = read_size(&mut delta).ok()?;
    let mut output = Vec::with_capacity(size);
    while let Some(&instruction) = delta.split_off_first() {
        let bytes = if instruction < 0x80 {
            // The instruction 0 is reserved.
            delta.split_off(..usize::from(instruction)).filter(|bytes| !bytes.is_empty())?
        } else {
            // Each set bit selects one operand byte: four for the offset, then three for the
            // length.
            let mut operands = 0;
            for bit in (0..7).filter(|bit| instruction >> bit & 1 == 1) {
                operands |= usize::from(*delta.split_off_first()?) << (8 * bit);
            }
            let length = if operands >> 32 == 0 { 0x10000 } else { operands >> 32 };
            base.get(operands & 0xffff_ffff..)?.get(..length)?
        };
        if bytes.len() > size - output.len() {
            return None;
        }
        output.extend_from_slice(bytes);
    }
    (output.len() == size).then_some(output)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn rejects_reserved_instruction() {
        assert_eq!(apply(b"", &[0, 1, 1, b'a']), Some(b"a".to_vec()));
        assert_eq!(apply(b"", &[0, 1, 0, 1, b'a']), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn applying_encoded_delta_yields_new_version(
            prefix in 0..140_000_usize,
            suffix in 0..140_000_usize,
            old in vec(any::<u8>(), 0..300),
            new in vec(any::<u8>(), 0..300),
        ) {
            let filler = b"seven b".repeat(20_000);
            let build_version = |middle: &[u8]| [&filler[..prefix], middle, &filler[..suffix]].concat();
            let (old, new) = (build_version(&old), build_version(&new));
            let delta = encode(&new, UnchangedRanges { prefix, suffix, previous_len: old.len() });
            prop_assert!(apply(&old, &delta) == Some(new));
        }

        #[test]
        fn arbitrary_instructions_yield_declared_size_or_fail(
            size in 0..40_u8,
            instructions in vec(any::<u8>(), 0..12),
        ) {
            let delta = [&[100, size], instructions.as_slice()].concat();
            prop_assert!(apply(&[1; 100], &delta).is_none_or(|output| output.len() == size.into()));
        }
    }
}
