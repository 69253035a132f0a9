//! The ctime changes on a volume that are not drift.

use bytemuck::{Pod, Zeroable};

/// The size of the `CTIMES` map, which evicts its least recently used records.
pub const MAX_CTIME_RECORDS: u32 = 1 << 14;

/// The maximum number of init container reruns that are recorded for one container.
pub const MAX_INIT_RERUNS: usize = 16;

/// The key of the `CTIMES` map: a device number and an inode number. It is not a keyed hash, so
/// that the next agent can copy the records.
pub type InodeKey = [u64; 2];

/// A file whose ctime was last set by a process of the node that did not modify its content, as in
/// kubelet's `fsGroup` pass. All times are in nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CtimeRecord {
    /// The file's ctime after that operation.
    pub ctime: u64,
    /// The file's mtime before and after that operation.
    pub mtime: u64,
    /// The ctime of the file's last change of any other kind.
    pub changed_at: u64,
}

impl CtimeRecord {
    /// Returns the state of a file whose current timestamps are `ctime` and `mtime`. The `stored`
    /// record applies only if the file has not changed since it was written.
    #[inline(always)]
    pub fn from_timestamps(ctime: u64, mtime: u64, stored: Option<&Self>) -> Self {
        let stored = stored.filter(|record| record.ctime == ctime && record.mtime == mtime);
        Self { ctime, mtime, changed_at: stored.map_or(ctime, |record| record.changed_at) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_record_applies_only_while_both_timestamps_match() {
        let stored = CtimeRecord { ctime: 30, mtime: 5, changed_at: 10 };
        let get_change_time =
            |ctime, mtime| CtimeRecord::from_timestamps(ctime, mtime, Some(&stored)).changed_at;
        assert_eq!(get_change_time(30, 5), 10);
        assert_eq!(get_change_time(31, 5), 31);
        assert_eq!(get_change_time(30, 30), 30);
        assert_eq!(CtimeRecord::from_timestamps(30, 5, None).changed_at, 30);
    }
}
