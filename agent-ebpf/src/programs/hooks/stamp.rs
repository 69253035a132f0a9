//! Passes the result of an exec's check from the first `kill` program to the second.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use palisade_ebpf::{STAMP_COUNT, Word};

use crate::context::Exec;
use crate::kernel_read::{Typed, offset};
use crate::maps;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct CheckResult(u64);

impl CheckResult {
    /// The exec is outside every tracked container.
    pub const UNTRACKED: Self = Self(0);
    pub const DENIED: Self = Self(1);
    pub const ALLOWED_DIRECT: Self = Self(2);
    pub const ALLOWED_INTERPRETED: Self = Self(3);
    const BITS: u32 = 2;

    #[inline(always)]
    pub fn for_allowed(exec: &Exec) -> Self {
        if exec.is_interpreted() { Self::ALLOWED_INTERPRETED } else { Self::ALLOWED_DIRECT }
    }
}

/// The current exec's element of the `STAMPS` map. If another thread overwrites the element, the
/// exec is checked twice.
pub struct Stamp {
    word: &'static Word,
    /// A keyed hash of the exec's identity, above the bits of the [`CheckResult`].
    tag: u64,
}

impl Stamp {
    #[inline(always)]
    pub fn from_task(task: Typed) -> Option<Self> {
        let thread = bpf_get_current_pid_tgid() as u32;
        let hash = maps::get_hash_key().mix([
            thread.into(),
            task.read(offset!(task_start_time)),
            task.read(offset!(task_exec_id)),
        ]);
        Some(Self { word: maps::STAMPS.get(thread % STAMP_COUNT)?, tag: hash << CheckResult::BITS })
    }

    #[inline(always)]
    pub fn write_result(&self, result: CheckResult) {
        self.word.set(self.tag | result.0);
    }

    /// Returns `None` if no result was written for this exec.
    #[inline(always)]
    pub fn read_result(&self) -> Option<CheckResult> {
        let result = self.word.get() ^ self.tag;
        (result >> CheckResult::BITS == 0).then_some(CheckResult(result))
    }
}
