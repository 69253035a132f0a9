//! Runs one command under the engine, as a runtime runs a container.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::Result;
use futures::StreamExt;
use libc::{SI_KERNEL, SIGHUP, SIGINT, SIGQUIT, SIGTERM, siginfo_t};
use palisade_api::DefectiveEntry;
use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook_tokio::SignalsInfo;

use super::CONTAINER;
use crate::engine::{
    ContainerTarget, EnforcementConfig, Engine, EventKind, NO_ENTRY_LIMIT, TICK_INTERVAL,
};
use crate::linux::sys;

/// Returns the command's exit status in a shell's encoding, and kills any processes that it left
/// running.
pub fn run(
    mut engine: Engine,
    config: EnforcementConfig,
    command: &[OsString],
    mut handle_event: impl FnMut(EventKind),
) -> Result<ExitCode> {
    let temp_cgroup = engine.hierarchy().create_temp_cgroup()?;
    let target = ContainerTarget::for_command(&temp_cgroup.cgroup)?;
    engine.track_container(&CONTAINER.into(), target, config, NO_ENTRY_LIMIT)?;
    for path in engine.missing_entries(CONTAINER) {
        match DefectiveEntry::detect_by_suffix(path) {
            Some(entry) => tracing::warn!("the entry {entry}"),
            None => tracing::warn!("the entry {path:?} matches no program"),
        }
    }

    let mut child = Command::new(&command[0]);
    temp_cgroup.attach_command(child.args(&command[1..]))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let exit_result = runtime.block_on(wait_for_exit(&mut engine, child, &mut handle_event))?;

    temp_cgroup.kill_all();
    engine.untrack_container(CONTAINER);
    engine.collect_events().into_iter().for_each(|event| handle_event(event.kind));
    Ok(ExitCode::from(match exit_result {
        Ok(status) => {
            status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
        }
        // The violation record has already given the reason.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::PERM) => 126,
        Err(error) => {
            tracing::error!("cannot run {:?}: {error}", command[0]);
            if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
        }
    }))
}

/// The inner error is the command's failure to start.
async fn wait_for_exit(
    engine: &mut Engine,
    command: Command,
    handle_event: &mut impl FnMut(EventKind),
) -> Result<io::Result<ExitStatus>> {
    let events = sys::register_readable(&*engine)?;
    let mut signals = SignalsInfo::<WithRawSiginfo>::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let mut child = match tokio::process::Command::from(command).spawn() {
        Ok(child) => child,
        Err(error) => return Ok(Err(error)),
    };
    let pid = child.id().and_then(|pid| Pid::from_raw(pid as i32));
    let mut ticks = tokio::time::interval(TICK_INTERVAL);
    loop {
        let pending_events = tokio::select! {
            status = child.wait() => return Ok(Ok(status?)),
            ready = events.readable() => {
                ready?.clear_ready();
                engine.collect_events()
            }
            _ = ticks.tick() => engine.tick(),
            Some(received) = signals.next() => {
                forward_signal(&received, pid);
                continue;
            }
        };
        pending_events.into_iter().for_each(|event| handle_event(event.kind));
    }
}

fn forward_signal(received: &siginfo_t, command: Option<Pid>) {
    // A terminal also sends keyboard signals directly to the command.
    let is_from_terminal = received.si_code == SI_KERNEL && received.si_signo != SIGHUP;
    if !is_from_terminal
        && let Some((pid, signal)) = command.zip(Signal::from_named_raw(received.si_signo))
    {
        let _ = rustix::process::kill_process(pid, signal);
    }
}
