//! Keyed hashes over 64-bit words. The key is random, and no container can read it.

use bytemuck::{Pod, Zeroable};

/// The secret key of all hashes, generated each time the programs are loaded.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct HashKey {
    /// The initial SipHash state.
    pub(crate) sip: SipState,
    pub(crate) text_seed: u64,
    mix: [u64; 3],
}

impl HashKey {
    /// Derives a key from six random words.
    pub const fn new([a, b, text_seed, c, d, e]: [u64; 6]) -> Self {
        // Odd multipliers lose no bits.
        Self { sip: SipState::new([a, b]), text_seed, mix: [c, d | 1, e | 1] }
    }

    /// Hashes `words` at a tenth of the cost of SipHash. For input that a container has little
    /// control over.
    #[inline(always)]
    pub fn mix<const N: usize>(&self, words: [u64; N]) -> u64 {
        words.into_iter().fold(self.mix[0], |state, word| self.mix_word(state, word))
    }

    /// Two rounds, because after one a flipped top bit can be cancelled by the next word.
    #[inline(always)]
    pub(crate) fn mix_word(&self, state: u64, word: u64) -> u64 {
        let round = |value: u64, factor: u64| {
            let product = value.wrapping_mul(factor);
            product ^ (product >> 32)
        };
        round(round(state ^ word, self.mix[1]), self.mix[2])
    }
}

/// SipHash-1-3 without the buffering of partial words, which the verifier cannot analyze.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct SipState([u64; 4]);

impl SipState {
    const fn new([a, b]: [u64; 2]) -> Self {
        let word = u64::from_be_bytes;
        Self([
            a ^ word(*b"somepseu"),
            b ^ word(*b"dorandom"),
            a ^ word(*b"lygenera"),
            b ^ word(*b"tedbytes"),
        ])
    }

    #[inline(always)]
    pub fn write(&mut self, word: u64) {
        self.0[3] ^= word;
        self.round();
        self.0[0] ^= word;
    }

    /// Returns the hash. `last` replaces SipHash's length block.
    #[inline(always)]
    pub fn finish(mut self, last: u64) -> u64 {
        self.write(last);
        self.0[2] ^= 0xff;
        self.round();
        self.round();
        self.round();
        self.0[0] ^ self.0[1] ^ self.0[2] ^ self.0[3]
    }

    #[inline(always)]
    fn round(&mut self) {
        let [a, b, c, d] = &mut self.0;
        let half_round = |sum: &mut u64, other: &mut u64, bits: u32| {
            *sum = sum.wrapping_add(*other);
            *other = other.rotate_left(bits) ^ *sum;
        };
        half_round(a, b, 13);
        *a = a.rotate_left(32);
        half_round(c, d, 16);
        half_round(a, d, 21);
        half_round(c, b, 17);
        *c = c.rotate_left(32);
    }
}

#[cfg(test)]
mod tests {
    use core::hash::Hasher as _;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn sip_hash_matches_reference_implementation(key: [u64; 2], words: Vec<u64>) {
            let mut actual = SipState::new(key);
            let mut reference = siphasher::sip::SipHasher13::new_with_keys(key[0], key[1]);
            for word in &words {
                actual.write(*word);
                reference.write(&word.to_le_bytes());
            }
            prop_assert_eq!(actual.finish((words.len() as u64 * 8) << 56), reference.finish());
        }

        #[test]
        fn mix_does_not_cancel_flipped_top_bit(key: [u64; 6], a: u64, b: u64) {
            let key = HashKey::new(key);
            prop_assert_ne!(key.mix([a, b]), key.mix([a ^ 1 << 63, b ^ (1 << 63 | 1 << 31)]));
        }
    }
}
