//! File operations that the standard library lacks.

use std::fs::Permissions;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use fs_err as fs;

use crate::process::{RunCommand, cmd};

/// Writes a file, creating its parent directories.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    create_parent_dirs(path)?;
    Ok(fs::write(path, contents)?)
}

/// Writes an executable file, creating its parent directories.
pub fn write_script(path: &Path, script: &str) -> Result<()> {
    write(path, script)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}

/// Creates `path` as a symlink to `target`, creating its parent directories.
pub fn symlink(target: impl AsRef<Path>, path: &Path) -> Result<()> {
    create_parent_dirs(path)?;
    Ok(fs::os::unix::fs::symlink(target, path)?)
}

/// Hard-links `path` to `source`, following symlinks. Copies the file if linking fails, as it does
/// across filesystems.
pub fn link_or_copy(source: &Path, path: &Path) -> Result<()> {
    create_parent_dirs(path)?;
    let source = fs::canonicalize(source)?;
    // Copying onto an existing hard link would truncate the source.
    ignore_not_found(fs::remove_file(path))?;
    if fs::hard_link(&source, path).is_err() {
        fs::copy(&source, path)?;
    }
    Ok(())
}

/// Copies the contents of the directory `source` into `target`, preserving owners, modes and links.
pub fn copy_tree(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    cmd!("cp", "--archive", "--no-target-directory", source, target).run_silently()
}

/// Removes `dir` and its contents. A missing `dir` is not an error.
pub fn remove_tree(dir: &Path) -> Result<()> {
    ignore_not_found(fs::remove_dir_all(dir))
}

/// Archives the contents of `dir` reproducibly. Compresses the archive if `archive` ends in `.gz`.
pub fn create_tar(dir: &Path, archive: &Path) -> Result<()> {
    cmd!("tar", "--create", "--auto-compress", "--file", archive, "--directory", dir)
        .args(["--sort=name", "--mtime=@946684800", "--owner=0", "--group=0", "--numeric-owner"])
        .args([r"--transform=s,^\./,,S", "."])
        .run_silently()
}

/// Returns the SHA-256 digest of the file `path`, in hexadecimal.
pub fn compute_sha256(path: &Path) -> Result<String> {
    let line = cmd!("sha256sum").stdin(fs::File::open(path)?.into_file()).read_stdout()?;
    Ok(line.chars().take_while(char::is_ascii_hexdigit).collect())
}

fn create_parent_dirs(path: &Path) -> Result<()> {
    Ok(path.parent().map_or(Ok(()), fs::create_dir_all)?)
}

fn ignore_not_found(result: std::io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
