//! Runs code in the namespaces of another process.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::process::{chroot, fchdir};

use super::sys;

/// An open namespace. The descriptor keeps the namespace alive.
pub struct Namespace {
    file: File,
    kind: &'static str,
    pub id: u64,
}

impl Namespace {
    /// `kind` is a name in `/proc/PID/ns`.
    pub fn from_pid(pid: u32, kind: &'static str) -> Result<Self> {
        let path = format!("/proc/{pid}/ns/{kind}");
        Self::open(&path, kind).with_context(|| format!("cannot open {path}"))
    }

    fn open(path: &str, kind: &'static str) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { id: file.metadata()?.ino(), file, kind })
    }

    /// Runs `action` in the namespace, passing this thread's `/proc` directory, which the namespace
    /// may not have mounted.
    ///
    /// The calling thread enters the namespace and returns. A new thread could wait milliseconds to
    /// be scheduled, which would delay a container's start.
    pub fn run_in_namespace<T>(&self, action: impl FnOnce(OwnedFd) -> io::Result<T>) -> Result<T> {
        let run = || {
            let proc_dir = open_directory("/proc/thread-self")?;
            let original_ns =
                Self::open(&format!("/proc/thread-self/ns/{}", self.kind), self.kind)?;
            if original_ns.id == self.id {
                return action(proc_dir);
            }
            // Entering a mount namespace changes the root and working directories.
            let directories = match self.kind {
                "mnt" => Some((open_directory("/")?, open_directory(".")?, sys::unshare_root()?)),
                _ => None,
            };
            self.enter()?;
            let result = action(proc_dir);
            let restore = || {
                original_ns.enter()?;
                if let Some((root, working_dir, ())) = directories {
                    fchdir(root).and_then(|()| chroot(".")).and_then(|()| fchdir(working_dir))?;
                }
                io::Result::Ok(())
            };
            restore().expect("cannot restore the agent's original namespace");
            result
        };
        run().with_context(|| format!("cannot run in {} namespace {}", self.kind, self.id))
    }

    /// Moves the calling thread into the namespace permanently.
    pub fn enter(&self) -> io::Result<()> {
        Ok(rustix::thread::move_into_link_name_space(self.file.as_fd(), None)?)
    }
}

/// Opens an `O_PATH` descriptor, which does not access the directory.
pub fn open_directory(path: &str) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}
