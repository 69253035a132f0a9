//! The pack format, in which objects are transferred. See `man gitformat-pack`.

mod delta;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub use read::PackReader;
pub use write::PackWriter;

const SIGNATURE: &[u8; 8] = b"PACK\0\0\0\x02";
/// The entry type of a delta whose base is identified by its offset in the pack.
const OFS_DELTA: u8 = 6;
/// The entry type of a delta whose base is identified by its object ID.
const REF_DELTA: u8 = 7;
/// The size of the largest object that is read into memory.
const MAX_OBJECT_BYTES: usize = 16 << 20;
