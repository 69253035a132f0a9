//! The two short files through which the agent and the guard communicate: the guard's PID and the
//! admission marker. A full disk changes neither's value.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::paths::{self, PINS_DIR, RUNTIME_DIR};
use crate::state_dir::{MarkerDir, create_private_directory};

/// Returns the value of the file `path` below `root`.
pub fn read_value(root: &Path, path: &str) -> Option<String> {
    let (markers, name) = get_fallback(root, path);
    markers.get(&name).or_else(|| fs::read_to_string(paths::resolve(root, path)).ok())
}

/// Writes `value` to the file `path` below `root`, or else to a marker in the BPF filesystem.
/// Release 0.1.0 reads only the file.
pub fn write_value(root: &Path, path: &str, value: &str) -> io::Result<()> {
    // Overwriting in place reuses the file's block, which truncating would free.
    let overwrite = || {
        let mut options = File::options();
        let file =
            options.write(true).create(true).truncate(false).open(paths::resolve(root, path))?;
        file.write_all_at(value.as_bytes(), 0)?;
        file.set_len(value.len() as u64)
    };
    // After a reboot the guard starts before the agent has created the directory.
    let result = overwrite().or_else(|_| {
        create_private_directory(&paths::resolve(root, RUNTIME_DIR)).and_then(|()| overwrite())
    });
    let (markers, name) = get_fallback(root, path);
    result.map(|()| markers.remove(&name)).or_else(|_| markers.set(&name, value))
}

fn get_fallback(root: &Path, path: &str) -> (MarkerDir, String) {
    let name = Path::new(path).file_stem().unwrap_or_default().to_string_lossy();
    (MarkerDir::new(&paths::resolve(root, PINS_DIR), "guard"), name.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::paths::GUARD_PID_FILE;

    #[test]
    fn returns_latest_value_whether_or_not_file_is_writable() {
        let temp_dir = tempfile::tempdir().unwrap();
        let (root, file) = (temp_dir.path(), paths::resolve(temp_dir.path(), GUARD_PID_FILE));
        let assert_round_trip = |value: &str| {
            write_value(root, GUARD_PID_FILE, value).unwrap();
            assert_eq!(read_value(root, GUARD_PID_FILE).as_deref(), Some(value));
        };
        fs::create_dir_all(&file).unwrap();
        assert_round_trip("1");
        fs::remove_dir(&file).unwrap();
        assert_round_trip("12345");
        assert_round_trip("67");
        assert_eq!(fs::read_to_string(&file).unwrap(), "67");
    }
}
