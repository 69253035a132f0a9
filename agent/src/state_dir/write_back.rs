//! State files whose failed writes are kept in memory and retried.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::StateDir;

/// A [`StateDir`] in which a write cannot fail.
pub struct WriteBackDir {
    state_dir: StateDir,
    /// The failed writes by file name.
    unsaved: BTreeMap<String, UnsavedFile>,
}

struct UnsavedFile {
    content: Vec<u8>,
    error_message: String,
}

impl WriteBackDir {
    /// Wraps `state_dir`.
    pub fn new(state_dir: StateDir) -> Self {
        Self { state_dir, unsaved: BTreeMap::new() }
    }

    /// Parses the latest content of the file `name` as JSON, whether or not it is on disk.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        match self.unsaved.get(name) {
            Some(file) => Ok(serde_json::from_slice(&file.content)?),
            None => self.state_dir.load(name),
        }
    }

    /// Writes `value` as JSON to the file `name`. Fails only if `value` cannot be serialized.
    pub fn save(&mut self, name: &str, value: &impl Serialize) -> Result<()> {
        self.write(name, serde_json::to_vec(value)?);
        Ok(())
    }

    /// Writes `content` to the file `name`, or keeps it for [`Self::retry_writes`].
    pub fn write(&mut self, name: &str, content: Vec<u8>) {
        match self.state_dir.write(name, &content, false) {
            Ok(()) => drop(self.unsaved.remove(name)),
            Err(error) => {
                let error_message = format!("{error:#}");
                self.unsaved.insert(name.to_owned(), UnsavedFile { content, error_message });
            }
        }
    }

    /// Repeats each failed write.
    pub fn retry_writes(&mut self) {
        for (name, file) in std::mem::take(&mut self.unsaved) {
            self.write(&name, file.content);
        }
    }

    /// Returns why the latest content of the file `name` is not on disk.
    pub fn get_error(&self, name: &str) -> Option<&str> {
        self.unsaved.get(name).map(|file| file.error_message.as_str())
    }

    /// Returns the error of one file whose latest content is not on disk.
    pub fn get_any_error(&self) -> Option<&str> {
        self.unsaved.values().next().map(|file| file.error_message.as_str())
    }

    /// Removes the file `name`, and cancels its pending write.
    pub fn remove(&mut self, name: &str) {
        self.unsaved.remove(name);
        self.state_dir.remove(name);
    }
}
