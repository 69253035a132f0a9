//! otel-tui, the OpenTelemetry Collector's OTLP receiver behind a terminal interface.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::process::{RunCommand, cmd};
use crate::wait;

/// An empty file, so that tmux ignores the user's own configuration.
const TMUX_CONFIG: &str = "/run/otel-tui.tmux.conf";

/// A running otel-tui. The program writes only to a terminal, so it runs in tmux on the host node,
/// and its output is read from the tmux pane.
pub struct OtlpReceiver {
    node_exec: PathBuf,
    pid: String,
}

impl OtlpReceiver {
    /// The host node's address in the test cluster's network.
    pub const ADDRESS: &str = "10.99.0.1";

    /// Starts a receiver for gRPC on port 4317 and HTTP on port 4318, in a terminal of `columns` by
    /// `rows`, on the cluster in `cluster_directory`.
    pub fn start(cluster_directory: &Path, columns: u16, rows: u16) -> Result<Self> {
        let mut receiver =
            Self { node_exec: cluster_directory.join("node-exec"), pid: String::new() };
        receiver.run_on_host(&format!("touch {TMUX_CONFIG}"))?;
        let program = format!("otel-tui --disable-internal-metrics --host {}", Self::ADDRESS);
        let new_session = format!("new -d -P -F #{{pane_pid}} -x {columns} -y {rows} {program}");
        receiver.pid = receiver.run_tmux(&new_session)?;
        receiver.wait_for_screen("Traces")?;
        receiver.run_tmux("send-keys Tab Tab")?;
        receiver.wait_for_screen("Logs (o)")?;
        Ok(receiver)
    }

    /// Waits until the log record list or the first record's details show `text`, and returns the
    /// screen.
    pub fn wait_for_screen(&self, text: &str) -> Result<String> {
        wait::wait_until(&format!("otel-tui to show {text:?}"), 120, || {
            let screen = self.run_tmux("capture-pane -p")?;
            ensure!(screen.contains(text), "the screen shows:\n{screen}");
            Ok(screen)
        })
    }

    /// Waits until the screen shows `text`, and returns the fields of the first log record.
    pub fn wait_for_record(&self, text: &str) -> Result<String> {
        Ok(extract_record_fields(&self.wait_for_screen(text)?))
    }

    /// Switches from the log records to the metrics.
    pub fn show_metrics(&self) -> Result<()> {
        self.run_tmux("send-keys Tab Tab Tab")?;
        self.wait_for_screen("Metrics (m)").map(drop)
    }

    fn run_tmux(&self, arguments: &str) -> Result<String> {
        let tmux = "env LC_ALL=C.UTF-8 tmux -u -S /run/otel-tui.sock";
        self.run_on_host(&format!("{tmux} -f {TMUX_CONFIG} {arguments}"))
    }

    fn run_on_host(&self, arguments: &str) -> Result<String> {
        cmd!(self.node_exec, "host").args(arguments.split_whitespace()).read_stdout()
    }
}

impl Drop for OtlpReceiver {
    fn drop(&mut self) {
        // otel-tui would outlive its terminal and keep the ports bound. Both commands fail
        // harmlessly if the process has already exited.
        let _ = self.run_on_host(&format!("kill -KILL {}", self.pid));
        let _ = self.run_tmux("kill-server");
    }
}

/// Extracts the log record's non-empty fields from the right-hand pane of `screen`.
fn extract_record_fields(screen: &str) -> String {
    let pane = screen.lines().filter_map(|line| line.split_once("║│")?.1.strip_suffix('│'));
    let fields = pane.filter_map(|line| line.rsplit_once('─')).map(|(_, field)| field.trim());
    let record = fields.skip_while(|field| *field != "LogRecord");
    let populated = record.filter(|field| field.contains(": ") && !field.ends_with(": 0"));
    populated.map(|field| format!("\n  {field}")).collect()
}
