//! Short named values, each stored as the target of a symbolic link.
//!
//! A short link needs no data block, so a full disk still accepts it, and it cannot be truncated.
//! The BPF filesystem, which has no size limit and no regular files, accepts links too.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::create_private_directory;

/// The name of a link that is about to replace another. The BPF filesystem rejects names with a
/// dot.
const TEMP_PREFIX: &str = "_";

/// A directory of markers, which is created with its first marker.
#[derive(Clone)]
pub struct MarkerDir(PathBuf);

impl MarkerDir {
    /// The subdirectory that contains all markers of a parent directory.
    pub const ROOT_NAME: &str = "markers";

    /// Returns the markers of the category `kind` below `parent`.
    pub fn new(parent: &Path, kind: &str) -> Self {
        Self(parent.join(Self::ROOT_NAME).join(kind))
    }

    /// Returns the value of the marker `name`, if it exists.
    pub fn get(&self, name: &str) -> Option<String> {
        fs::read_link(self.get_path(name).ok()?).ok()?.into_os_string().into_string().ok()
    }

    /// Returns the names of all markers.
    pub fn list_names(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| !name.starts_with(TEMP_PREFIX)).collect()
    }

    /// Creates or atomically replaces the marker `name`. On an error the marker is removed, so
    /// that it never has an outdated value.
    pub fn set(&self, name: &str, value: &str) -> io::Result<()> {
        let path = self.get_path(name)?;
        let result = symlink(value, &path).or_else(|error| match error.kind() {
            ErrorKind::NotFound => {
                create_private_directory(&self.0).and_then(|()| symlink(value, &path))
            }
            ErrorKind::AlreadyExists => {
                let temp_path = self.0.join(format!("{TEMP_PREFIX}{name}"));
                let _ = fs::remove_file(&temp_path);
                symlink(value, &temp_path).and_then(|()| fs::rename(&temp_path, &path))
            }
            _ => Err(error),
        });
        result.inspect_err(|_| self.remove(name))
    }

    /// Makes `names` the only markers, as far as the filesystem allows. Returns the first error.
    pub fn replace_names(&self, names: &BTreeSet<String>) -> io::Result<()> {
        let existing_names = self.list_names();
        existing_names.difference(names).for_each(|name| self.remove(name));
        let results: Vec<_> =
            names.difference(&existing_names).map(|name| self.set(name, "true")).collect();
        results.into_iter().collect()
    }

    /// Removes the marker `name`, if it exists.
    pub fn remove(&self, name: &str) {
        let _ = self.get_path(name).map(fs::remove_file);
    }

    fn get_path(&self, name: &str) -> io::Result<PathBuf> {
        if name.is_empty() || name.starts_with(TEMP_PREFIX) || name.contains(['/', '.']) {
            return Err(io::Error::other(format!("invalid marker name {name:?}")));
        }
        Ok(self.0.join(name))
    }
}
