//! Workspace paths and cargo builds.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;
use tempfile::TempDir;

use crate::files;
use crate::process::{RunCommand, cmd, join_thread};

/// The name of the agent's executable.
pub const AGENT: &str = "palisade-agent";
/// The name of the controller's executable.
pub const CONTROLLER: &str = "palisade-controller";
/// The name of the kubectl plugin's executable.
pub const PLUGIN: &str = "kubectl-palisade";

/// Returns the directory of the workspace's `Cargo.toml`.
pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// Returns Cargo's target directory, which `CARGO_TARGET_DIR` overrides.
pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Returns the path of `name` in `xtask/scripts`.
pub fn script_path(name: &str) -> PathBuf {
    root().join("xtask/scripts").join(name)
}

/// Creates a directory under `target/tmp` that is removed on drop.
pub fn create_temp_dir() -> Result<TempDir> {
    let parent = target_dir().join("tmp");
    fs_err::create_dir_all(&parent)?;
    Ok(tempfile::tempdir_in(parent)?)
}

/// Builds a command that runs `cargo subcommand` in the workspace's root.
pub fn cargo_command(subcommand: &str) -> Command {
    let mut command = cmd!(env!("CARGO"), subcommand);
    command.current_dir(root());
    command
}

/// Builds a cargo command for the whole workspace, so that every caller resolves the same features
/// and shares one build of the dependencies.
pub fn cargo_workspace_command(subcommand: &str) -> Command {
    let mut command = cargo_command(subcommand);
    command.arg("--workspace");
    command.env("RUSTC_WORKSPACE_WRAPPER", script_path("link-static"));
    command
}

/// A CPU architecture that Palisade is released for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Architecture {
    /// x86-64
    Amd64,
    /// AArch64
    Arm64,
}

impl Architecture {
    /// This machine's architecture.
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// The architecture's name in Kubernetes and OCI.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// Cargo's arguments for a build with Debian's cross compiler.
    fn cross_arguments(self) -> [String; 2] {
        let cpu = match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        };
        let target = format!("{cpu}-unknown-linux-gnu");
        let linker = format!("--config=target.{target}.linker='{cpu}-linux-gnu-gcc'");
        [format!("--target={target}"), linker]
    }
}

/// The settings of a build.
#[derive(Clone, Copy)]
pub enum Profile {
    /// An unoptimized build, which shares its dependencies with `cargo test`.
    Dev,
    /// An optimized build for this machine.
    Release,
    /// A release build for distribution, with `--locked` dependencies.
    Dist(Architecture),
}

/// The executables of one cargo run, linked into a directory that later runs do not overwrite.
pub struct Build {
    programs: BTreeMap<String, PathBuf>,
    _dir: TempDir,
}

impl Build {
    /// Builds the named programs and integration tests.
    pub fn new(profile: Profile, programs: &[&str], tests: &[&str]) -> Result<Self> {
        Self::from_messages(&run_build(cargo_workspace_command("build"), profile, programs, tests)?)
    }

    /// Builds `programs` from the workspace in `checkout`, a new temporary directory, and reuses
    /// the dependencies that this workspace has compiled.
    ///
    /// Cargo identifies a workspace crate by its relative path and compares modification times, so
    /// two checkouts that share a build directory can be given each other's artifacts. The absolute
    /// path of `RUSTC_WORKSPACE_WRAPPER` is part of a workspace crate's hash, and keeps them apart.
    pub fn from_checkout(checkout: &Path, programs: &[&str]) -> Result<Self> {
        let mut cargo = cargo_workspace_command("build");
        cargo.arg("--locked").current_dir(checkout);
        cargo.env("RUSTC_WORKSPACE_WRAPPER", checkout.join("xtask/scripts/link-static"));
        // Only intermediate artifacts are shared, so no program in `target/debug` is overwritten.
        cargo.env("CARGO_BUILD_BUILD_DIR", target_dir());
        cargo.env("CARGO_TARGET_DIR", checkout.join("target"));
        cargo.env("CARGO_INCREMENTAL", "0");
        let messages = run_build(cargo, Profile::Dev, programs, &[])?;
        for message in &messages {
            let package = message["package_id"].as_str().unwrap_or_default();
            ensure!(
                !(package.starts_with("path+") && message["fresh"] == true),
                "cargo reused another checkout's artifact for {package}; run `cargo clean`"
            );
        }
        Self::from_messages(&messages)
    }

    /// Uses the prebuilt executables `programs` in `directory`.
    pub fn from_directory(directory: &Path, programs: &[&str]) -> Result<Self> {
        Self::from_executables(programs.iter().map(|name| (*name, directory.join(name))))
    }

    fn from_messages(messages: &[Value]) -> Result<Self> {
        Self::from_executables(messages.iter().filter_map(|message| {
            Some((message["target"]["name"].as_str()?, message["executable"].as_str()?.into()))
        }))
    }

    fn from_executables<'a>(executables: impl Iterator<Item = (&'a str, PathBuf)>) -> Result<Self> {
        let dir = create_temp_dir()?;
        let mut programs = BTreeMap::new();
        for (name, executable) in executables {
            let path = dir.path().join(name);
            files::link_or_copy(&executable, &path)?;
            programs.insert(name.to_owned(), path);
        }
        Ok(Self { programs, _dir: dir })
    }

    /// Builds the agent, the controller and the kubectl plugin.
    pub fn compile_product(profile: Profile) -> Result<Self> {
        Self::new(profile, &[AGENT, CONTROLLER, PLUGIN], &[])
    }

    /// Returns the path of the program or test `name`, or an error if it was not built.
    pub fn get_program_path(&self, name: &str) -> Result<&Path> {
        let path =
            self.programs.get(name).with_context(|| format!("cargo did not build {name}"))?;
        Ok(path)
    }
}

/// Adds the targets and the profile to the `cargo build` command `cargo`, runs it, and returns its
/// JSON messages.
fn run_build(
    mut cargo: Command,
    profile: Profile,
    programs: &[&str],
    tests: &[&str],
) -> Result<Vec<Value>> {
    cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    cargo.args(programs.iter().flat_map(|name| ["--bin", name]));
    cargo.args(tests.iter().flat_map(|name| ["--test", name]));
    match profile {
        // Selecting a test enables the features of dev-dependencies, so that this build and `cargo
        // test` share compiled dependencies. The `usage` test is the cheapest to build.
        Profile::Dev => cargo.args(["--test", "usage"]),
        Profile::Release => cargo.arg("--release"),
        Profile::Dist(Architecture::NATIVE) => cargo.args(["--release", "--locked"]),
        Profile::Dist(architecture) => {
            cargo.args(["--release", "--locked"]).args(architecture.cross_arguments())
        }
    };
    // Cargo has already printed its diagnostics, so the error omits the JSON output.
    let messages = cargo.read_stdout().ok().context("the build failed")?;
    messages.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

/// Runs `build` on another thread while this thread runs `foreground_task`, which is typically
/// I/O-bound.
pub fn build_concurrently<B: Send, T>(
    build: impl FnOnce() -> Result<B> + Send,
    foreground_task: impl FnOnce() -> Result<T>,
) -> Result<(B, T)> {
    thread::scope(|scope| {
        let build_thread = scope.spawn(build);
        let result = foreground_task();
        Ok((join_thread(build_thread)?, result?))
    })
}
