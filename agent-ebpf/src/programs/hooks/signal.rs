//! Ends an exec that can no longer fail.

use aya_ebpf::helpers::bpf_send_signal;
use palisade_ebpf::Shared;

use crate::kernel_read::increment;

const SIGKILL: u32 = 9;

#[inline(always)]
pub fn kill_current_task(shared: &Shared) {
    // SAFETY: the helper takes no pointers.
    if unsafe { bpf_send_signal(SIGKILL) } != 0 {
        increment(&shared.failed_kills);
    }
}
