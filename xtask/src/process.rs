//! Runs subprocesses, with errors that include the command line, exit status and output.

use std::env;
use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::ScopedJoinHandle;

use anyhow::{Context, Result, ensure};

/// Builds a [`Command`] from arguments of mixed types.
#[macro_export]
macro_rules! cmd {
    ($program:expr $(, $arg:expr)* $(,)?) => {{
        let mut command = $crate::process::new_command(&$program);
        command$(.arg(&$arg))*.stdin(std::process::Stdio::null());
        command
    }};
}
pub use cmd;

/// Creates a [`Command`] without the package variables that `cargo run` sets for xtask.
pub fn new_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // Build scripts that track these variables (as ring's does) would otherwise rerun whenever a
    // build started by xtask follows a build started from a shell, or the reverse.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command
}

/// Runs a [`Command`] to completion, and treats a non-zero exit status as an error.
pub trait RunCommand {
    /// Runs the command with inherited stdout and stderr.
    fn run(&mut self) -> Result<()>;

    /// Runs the command and returns its stdout. On failure, the error includes stdout and stderr.
    fn read_stdout(&mut self) -> Result<String>;

    /// Like [`RunCommand::read_stdout`], with `input` on stdin.
    fn run_with_stdin(&mut self, input: &str) -> Result<String>;

    /// Like [`RunCommand::read_stdout`], but discards the output on success.
    fn run_silently(&mut self) -> Result<()> {
        self.read_stdout().map(drop)
    }
}

impl RunCommand for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format_spawn_error(self))?;
        ensure!(status.success(), "`{}` failed ({status})", format_command_line(self));
        Ok(())
    }

    fn read_stdout(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format_spawn_error(self))?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        ensure!(
            output.status.success(),
            "`{}` failed ({}):\n{stdout}{}",
            format_command_line(self),
            output.status,
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        Ok(stdout)
    }

    fn run_with_stdin(&mut self, input: &str) -> Result<String> {
        // A pipe would need a writer thread to avoid a deadlock. A file does not.
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(input.as_bytes())?;
        self.stdin(Stdio::from(file.reopen()?)).read_stdout()
    }
}

/// A child process that is killed on drop.
pub struct Background(pub Child);

impl Background {
    /// Spawns `command` with its stdout piped.
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(
            command.stdout(Stdio::piped()).spawn().with_context(|| format_spawn_error(command))?,
        ))
    }

    /// Takes the child's stdout pipe. Fails if stdout is not piped or was already taken.
    pub fn stdout(&mut self) -> Result<ChildStdout> {
        self.0.stdout.take().context("the child's stdout is not piped or was already taken")
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Both calls fail only if the process has already exited.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn format_command_line(command: &Command) -> String {
    let arguments = [command.get_program()].into_iter().chain(command.get_args());
    arguments.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

fn format_spawn_error(command: &Command) -> String {
    format!("cannot start {}; is it installed?", command.get_program().display())
}

/// Finds a program on `PATH`.
pub fn find_executable(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// Quotes one argument for a POSIX shell.
pub fn shell_quote(argument: impl AsRef<OsStr>) -> String {
    format!("'{}'", argument.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

/// Joins `thread`, and propagates its panic.
pub fn join_thread<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shell_quote_preserves_special_characters() {
        let argument = r#"it's $HOME `a` "b" \ *"#;
        let script = format!("printf %s {}", shell_quote(argument));
        assert_eq!(cmd!("sh", "-c", script).read_stdout().unwrap(), argument);
    }

    #[test]
    fn error_includes_exit_status_and_stderr() {
        let error = cmd!("sh", "-c", "cat >&2; exit 3").run_with_stdin("no such pod").unwrap_err();
        assert!(error.to_string().ends_with("(exit status: 3):\nno such pod"), "{error}");
    }
}
