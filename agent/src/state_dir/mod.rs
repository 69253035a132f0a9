//! State files. Each starts with a format version line, has a checksum, and is replaced atomically.
//!
//! The checksum in a file detects truncation and corruption. A copy of it in a marker, which is
//! set before each write, detects that the file is stale because the write failed.

mod checksum;
mod markers;
mod write_back;

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use self::checksum::{compute_checksum, insert_checksum, strip_checksum};
pub use self::markers::MarkerDir;
pub use self::write_back::WriteBackDir;

const HEADER: &str = "palisade 1\n";

/// The name prefix of a file that is still being written.
const TEMP_PREFIX: &str = ".";

/// A directory that only root can read. It is created with its first file.
#[derive(Clone)]
pub struct StateDir {
    path: PathBuf,
    /// Each has the checksum of every file's latest content.
    checksum_dirs: Vec<MarkerDir>,
}

impl StateDir {
    /// Does no I/O.
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), checksum_dirs: Vec::new() }
    }

    /// Records checksums in `markers` too, for [`Self::is_stale`].
    pub fn with_checksums(mut self, markers: MarkerDir) -> Self {
        self.checksum_dirs.push(markers);
        self
    }

    /// Returns the names of the files that exist, or whose write was attempted.
    pub fn list_files(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let marked_names = self.checksum_dirs.iter().flat_map(MarkerDir::list_names);
        names.filter(|name| !name.starts_with(TEMP_PREFIX)).chain(marked_names).collect()
    }

    /// Reads the file `name` as JSON.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_slice(&self.read(name)?).with_context(|| {
            format!("cannot parse the state file {name} in {}", self.path.display())
        })
    }

    /// Returns the content of the file `name`, without its header and checksum.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.get_path(name)?;
        let stored = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let stored = stored.strip_prefix(HEADER.as_bytes()).with_context(|| {
            format!(
                "{}: expected the header {HEADER:?}; the file is corrupt or from a newer Palisade",
                path.display()
            )
        })?;
        strip_checksum(stored).with_context(|| format!("{} is corrupt", path.display()))
    }

    /// Returns whether the file `name` lacks the content of the last attempt to write it.
    pub fn is_stale(&self, name: &str) -> bool {
        let actual = self.read(name).ok().map(|content| compute_checksum(&content));
        let mut checksums = self.checksum_dirs.iter().filter_map(|markers| markers.get(name));
        checksums.any(|expected| Some(expected) != actual)
    }

    /// Writes `content`, a JSON object or a protobuf message. With `durable`, the content is synced
    /// before the rename, so a power failure cannot truncate the file.
    pub fn write(&self, name: &str, content: &[u8], durable: bool) -> Result<()> {
        let path = self.get_path(name)?;
        let temp_path = self.path.join(format!("{TEMP_PREFIX}{name}"));
        let checksum = compute_checksum(content);
        for markers in &self.checksum_dirs {
            // Without its marker, the file is still checked against its own checksum.
            let _ = markers.set(name, &checksum);
        }
        let write = || {
            let mut file = fs::File::create(&temp_path).or_else(|error| match error.kind() {
                ErrorKind::NotFound => {
                    create_private_directory(&self.path).and_then(|()| fs::File::create(&temp_path))
                }
                _ => Err(error),
            })?;
            file.write_all(HEADER.as_bytes())?;
            file.write_all(&insert_checksum(content, &checksum))?;
            if durable {
                file.sync_data()?;
            }
            fs::rename(&temp_path, &path)
        };
        let Err(error) = write() else { return Ok(()) };
        let _ = fs::remove_file(&temp_path);
        if self.read(name).is_ok_and(|stored| stored == content) {
            return Ok(());
        }
        Err(error).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Removes the file `name`, if it exists.
    pub fn remove(&self, name: &str) {
        let _ = self.get_path(name).map(fs::remove_file);
        self.checksum_dirs.iter().for_each(|markers| markers.remove(name));
    }

    fn get_path(&self, name: &str) -> Result<PathBuf> {
        ensure!(
            !name.is_empty() && !name.starts_with(TEMP_PREFIX) && !name.contains('/'),
            "invalid state file name {name:?}"
        );
        Ok(self.path.join(name))
    }
}

/// Creates the directory `path` and its parents, readable only by root, unless it exists.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn rejects_unknown_header_and_path_traversal() {
        let temp_dir = tempfile::tempdir().unwrap();
        let state_dir = StateDir::new(&temp_dir.path().join("state"));
        state_dir.write("a", br#"{"b":1}"#, false).unwrap();
        assert_eq!(state_dir.load::<Value>("a").unwrap(), json!({"b": 1}));
        fs::write(temp_dir.path().join("state/a"), "palisade 2\n[1]").unwrap();
        assert!(state_dir.load::<Value>("a").unwrap_err().to_string().contains("newer Palisade"));
        assert!(state_dir.write("../escape", b"1", false).is_err());
    }

    #[test]
    fn failed_write_leaves_stale_file_until_retry_succeeds() {
        let temp_dir = tempfile::tempdir().unwrap();
        let state_dir = StateDir::new(&temp_dir.path().join("state"))
            .with_checksums(MarkerDir::new(temp_dir.path(), "state"));
        let mut files = WriteBackDir::new(state_dir.clone());
        let (old, new) = (json!({"version": 1}), json!({"version": 2}));
        files.save("a", &old).unwrap();

        // A directory at the temporary file's path makes each write fail.
        let temp_path = temp_dir.path().join("state/.a");
        fs::create_dir(&temp_path).unwrap();
        files.save("a", &old).unwrap();
        assert_eq!((files.get_error("a"), state_dir.is_stale("a")), (None, false));
        files.save("a", &new).unwrap();
        files.retry_writes();
        assert!(files.get_error("a").unwrap().contains("cannot write") && state_dir.is_stale("a"));
        assert_eq!(state_dir.load::<Value>("a").unwrap(), old);
        assert_eq!(files.load::<Value>("a").unwrap(), new);

        fs::remove_dir(&temp_path).unwrap();
        files.retry_writes();
        assert_eq!((files.get_any_error(), state_dir.is_stale("a")), (None, false));
        assert_eq!(state_dir.load::<Value>("a").unwrap(), new);
        files.remove("a");
        assert!(state_dir.list_files().is_empty());
    }
}
