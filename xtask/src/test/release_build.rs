//! The programs and the chart of the last release, built from Git history into the cache.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;

use crate::files;
use crate::install::get_or_install;
use crate::process::{RunCommand, cmd};
use crate::workspace::{self, AGENT, Build, CONTROLLER};

/// The commit of release 0.1.0.
const RELEASE_COMMIT: &str = "6d339f21afa8f95c2926f9c2682c7f91af2a7d22";

const PROGRAMS: [&str; 2] = [AGENT, CONTROLLER];

pub struct ReleaseBuild {
    pub build: Build,
    /// The release's `deploy` directory, which contains its chart and its test cluster values.
    pub deploy_directory: PathBuf,
}

impl ReleaseBuild {
    /// Builds the release, unless it is already cached.
    pub fn load_or_build() -> Result<Self> {
        let cache_directory =
            get_or_install("release", (RELEASE_COMMIT, PROGRAMS), |cache_directory| {
                let checkout = workspace::create_temp_dir()?;
                extract_commit(workspace::root(), RELEASE_COMMIT, checkout.path())?;
                let build = Build::from_checkout(checkout.path(), &PROGRAMS)?;
                for name in PROGRAMS {
                    fs::copy(build.get_program_path(name)?, cache_directory.join(name))?;
                }
                files::copy_tree(&checkout.path().join("deploy"), &cache_directory.join("deploy"))
            })?;
        Ok(Self {
            build: Build::from_directory(&cache_directory, &PROGRAMS)?,
            deploy_directory: cache_directory.join("deploy"),
        })
    }
}

/// Writes the files of `commit` into `output_directory`, and changes nothing in `repository`.
fn extract_commit(repository: &Path, commit: &str, output_directory: &Path) -> Result<()> {
    cmd!("git", "-C", repository, "cat-file", "-e", format!("{commit}^{{commit}}"))
        .run_silently()
        .with_context(|| {
            format!(
                "the Git history in {} lacks the release commit {commit}; use a full clone, or run \
                 `git fetch --unshallow` in a shallow one",
                repository.display()
            )
        })?;
    let archive = tempfile::NamedTempFile::new()?;
    cmd!("git", "-C", repository, "archive", "--format=tar", "--output", archive.path(), commit)
        .run_silently()?;
    cmd!("tar", "--extract", "--file", archive.path(), "--directory", output_directory)
        .run_silently()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extracts_committed_files_and_reports_missing_commit() {
        let (repository, output) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let run_git = |arguments: &str| {
            cmd!(
                "git",
                "-C",
                repository.path(),
                "-c",
                "user.name=a",
                "-c",
                "user.email=a@example.com"
            )
            .args(arguments.split(' '))
            .envs([("GIT_CONFIG_GLOBAL", ""), ("GIT_CONFIG_NOSYSTEM", "1")])
            .run_silently()
            .unwrap();
        };
        let file = repository.path().join("file");
        fs::write(&file, "committed").unwrap();
        ["init", "add file", "commit --message=first"].into_iter().for_each(run_git);
        fs::write(&file, "modified").unwrap();

        extract_commit(repository.path(), "HEAD", output.path()).unwrap();
        assert_eq!(fs::read_to_string(output.path().join("file")).unwrap(), "committed");

        let error = extract_commit(repository.path(), RELEASE_COMMIT, output.path()).unwrap_err();
        let message = error.to_string();
        assert!(message.contains(RELEASE_COMMIT) && message.contains("--unshallow"), "{message}");
    }
}
