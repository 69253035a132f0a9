//! Measures the layout of `ovl_inode` on a kernel whose overlay module has no BTF.

use crate::kernel_read::{get_current_task, offset};

/// The number of words before the embedded `struct inode` that are searched.
const MAX_WORDS: u32 = 64;

/// Returns the value for [`palisade_ebpf::Offsets::overlay_redirect`], or zero if it is not found.
///
/// The agent runs this program with `BPF_PROG_TEST_RUN`, and never attaches it. The arguments are
/// the descriptor of an overlay directory, and the first eight bytes of that directory's redirect.
/// Aya's attribute for raw tracepoints would discard the return value.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub extern "C" fn palisade_find_redirect(&[descriptor, redirect]: &[u64; 2]) -> u32 {
    let inode = get_current_task()
        .read_pointer(offset!(task_files))
        .read_pointer(offset!(files_table))
        .read_pointer(offset!(table_descriptors))
        .read_pointer(8 * descriptor as u32)
        .read_pointer(offset!(file_inode));
    (1..MAX_WORDS + 1)
        .map(|word_count| 8 * word_count)
        .find(|distance| {
            inode.get_container_of(*distance).read_pointer(0).read::<u64>(0) == redirect
        })
        .unwrap_or(0)
}
