//! An inode's timestamps, and the state that `ctime_hooks` keeps about them.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap};
use palisade_ebpf::{CtimeRecord, InodeKey, MAX_CTIME_RECORDS};

use crate::kernel_read::{KernelStruct, Untyped, offset};
use crate::maps;

/// Since 6.13 the top bits of a ctime's nanoseconds are flags.
pub const NANOS_MASK: u32 = (1 << 30) - 1;
pub const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// The low bits of `rw_semaphore.owner`.
const LOCK_OWNER_FLAGS: u64 = 0b111;

const OBSERVATION_COUNT: u32 = 1 << 12;

/// A file's state before an operation of the node.
#[repr(C)]
pub struct Observation {
    /// The value of [`compute_tag`] for the file, or zero.
    pub tag: u64,
    /// The address of the `mm_struct` that identifies the node's process.
    pub process: u64,
    pub state: CtimeRecord,
}

/// A direct-mapped cache, indexed by tag.
#[map]
static OBSERVATIONS: Array<Observation> = Array::with_max_entries(OBSERVATION_COUNT, 0);

#[map]
pub static CTIMES: LruHashMap<InodeKey, CtimeRecord> =
    LruHashMap::with_max_entries(MAX_CTIME_RECORDS, 0);

#[inline(always)]
pub fn compute_tag(key: &InodeKey) -> u64 {
    maps::get_hash_key().mix(*key)
}

/// Returns the cache element for `tag`, which may belong to another file.
#[inline(always)]
pub fn get_observation(tag: u64) -> Option<&'static mut Observation> {
    // SAFETY: the element is plain integers, and an array's elements are never freed.
    OBSERVATIONS.get_ptr_mut(tag as u32 % OBSERVATION_COUNT).map(|element| unsafe { &mut *element })
}

#[inline(always)]
pub fn get_record(key: &InodeKey) -> Option<&'static CtimeRecord> {
    // SAFETY: the map is preallocated, so the memory of a deleted record stays valid.
    unsafe { CTIMES.get(key) }
}

/// Returns the ctime of the last change to `inode`, ignoring the node's changes of metadata.
#[inline(always)]
pub fn read_change_time(inode: Untyped) -> u64 {
    let (key, ctime, mtime) = (read_inode_key(inode), read_ctime(inode), read_mtime(inode));
    let tag = compute_tag(&key);
    // The kernel sets the ctime before a hook can record it. Meanwhile the process that the hooks
    // have observed holds the inode's lock.
    if let Some(observation) = get_observation(tag)
        && observation.tag == tag
        && observation.state.mtime == mtime
        && observation.process == read_lock_owner(inode)
    {
        return observation.state.changed_at;
    }
    CtimeRecord::from_timestamps(ctime, mtime, get_record(&key)).changed_at
}

/// Returns the address of the `mm_struct` of the task that has locked `inode`, or zero.
#[inline(always)]
fn read_lock_owner(inode: Untyped) -> u64 {
    let owner = match offset!(inode_lock_owner) {
        0 => return 0,
        owner_offset => inode.read::<u64>(owner_offset),
    };
    // A flag means that the field names a reader, which may have released the lock.
    if owner & LOCK_OWNER_FLAGS != 0 {
        return 0;
    }
    Untyped::from_address(owner).read(offset!(task_memory))
}

#[inline(always)]
pub fn read_inode_key<const TYPED: bool>(inode: KernelStruct<TYPED>) -> InodeKey {
    let device: u32 =
        inode.read_pointer(offset!(inode_superblock)).read(offset!(superblock_device));
    [device.into(), inode.read(offset!(inode_number))]
}

#[inline(always)]
pub fn read_ctime<const TYPED: bool>(inode: KernelStruct<TYPED>) -> u64 {
    to_nanos(inode.read(offset!(inode_ctime_seconds)), inode.read(offset!(inode_ctime_nanos)))
}

#[inline(always)]
pub fn read_mtime<const TYPED: bool>(inode: KernelStruct<TYPED>) -> u64 {
    to_nanos(inode.read(offset!(inode_mtime_seconds)), inode.read(offset!(inode_mtime_nanos)))
}

#[inline(always)]
fn to_nanos(seconds: u64, nanos: u32) -> u64 {
    seconds.wrapping_mul(NANOS_PER_SECOND).wrapping_add((nanos & NANOS_MASK).into())
}
