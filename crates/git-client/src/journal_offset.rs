//! The reference from an in-memory tree to data in the journal.

/// The offset of the journal's first record, which is the length of the header line.
pub const FIRST_RECORD_OFFSET: u64 = 19;

/// The byte offset in the journal of a record or of a file's content. Offsets inside the header
/// are sentinel values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JournalOffset(pub u64);

impl JournalOffset {
    /// Marks content that the journal never stores, such as a file over the size limit.
    pub const ABSENT: Self = Self(0);
    /// Marks a file that is not stored because the disk was full.
    pub const DROPPED: Self = Self(1);

    /// Whether the offset refers to data, and is not a sentinel value.
    pub fn is_stored(self) -> bool {
        self.0 >= FIRST_RECORD_OFFSET
    }
}
