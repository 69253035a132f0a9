//! All of the agent's `unsafe`, each piece behind a safe function.
#![allow(unsafe_code, reason = "these calls have no safe form")]

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{self, NonNull};

use palisade_ebpf::Shared;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The programs' [`Shared`] array, mapped into this process.
pub struct SharedMemory(NonNull<Shared>);

// SAFETY: `Shared` contains only atomics, and the mapping is not tied to a thread.
unsafe impl Send for SharedMemory {}
// SAFETY: a shared reference gives access only to those atomics.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Maps the array `map`. The kernel rejects a map that is too small.
    pub fn map(map: impl AsFd) -> io::Result<Self> {
        let (size, protection) = (size_of::<Shared>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing else is replaced.
        let start = unsafe {
            rustix::mm::mmap(ptr::null_mut(), size, protection, MapFlags::SHARED, map, 0)
        }?;
        NonNull::new(start.cast()).map(Self).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
    }
}

impl Deref for SharedMemory {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        // SAFETY: the mapping is aligned and lasts as long as `self`, and any bytes are valid.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: `map` made this mapping, and no reference to it outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), size_of::<Shared>()) };
    }
}

/// Registers `source` with Tokio for read readiness. Must be called inside a runtime.
pub fn register_readable(source: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let descriptor = source.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

/// Makes `command` join a cgroup before it execs, and get SIGKILL when the calling thread exits.
pub fn start_in_cgroup(command: &mut Command, cgroup_procs: OwnedFd) {
    let join = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        rustix::io::write(&cgroup_procs, b"0")?;
        Ok(())
    };
    // SAFETY: `join` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(join) };
}

/// Gives the calling thread a root and working directory of its own, as entering a mount
/// namespace requires.
pub fn unshare_root() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table could invalidate other threads' descriptors.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?)
}

/// Moves the calling thread into a new copy of its mount namespace.
pub fn unshare_mounts() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table could invalidate other threads' descriptors.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?)
}

/// Returns the socket that a container runtime passes to a plugin that it launches. Call this once,
/// before opening anything.
pub fn inherited_socket(descriptor: u16) -> UnixStream {
    // SAFETY: the runtime opened it for this process, in which nothing else owns it.
    unsafe { UnixStream::from_raw_fd(descriptor.into()) }
}

/// Returns freed memory to the kernel. Parsing the kernel's BTF leaves about 30 MiB of it.
pub fn trim_heap() {
    // SAFETY: it releases only pages that the allocator holds no allocation in.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
