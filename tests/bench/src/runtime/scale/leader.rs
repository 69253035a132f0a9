//! The process of the controller replica that holds the leader Lease.

use anyhow::{Context, Result};
use palisade_tests::{
    Node,
    installation::{get_leader, system_kubectl},
};

pub struct Leader {
    container: String,
    pid: String,
}

impl Leader {
    pub fn find() -> Result<Self> {
        let id = system_kubectl("get pod -o jsonpath={.status.containerStatuses[0].containerID}");
        let container = id.arg(get_leader()).try_run()?.replace("containerd://", "");
        let tasks = Node::Host.command("ctr --namespace k8s.io tasks list").try_run()?;
        let task = tasks.lines().find_map(|line| line.strip_prefix(&container));
        let pid = task
            .and_then(|task| task.split_whitespace().next())
            .context("the leader's container has no running task")?;
        Ok(Self { pid: pid.to_owned(), container })
    }

    /// Returns the peak RSS in MiB.
    pub fn read_peak_rss(&self) -> Result<f64> {
        let status = self.read_proc_file("status")?;
        let size = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(size.context("the status has no VmHWM")?.trim().parse::<f64>()? / 1024.0)
    }

    /// Returns the total user and system CPU time.
    pub fn read_cpu_seconds(&self) -> Result<f64> {
        let stat = self.read_proc_file("stat")?;
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / rustix::param::clock_ticks_per_second() as f64)
    }

    /// Sends SIGTERM, as an upgrade does. The leader releases the Lease, and the other replica
    /// acquires it.
    pub fn stop(self) -> Result<()> {
        let kill = Node::Host.command("ctr --namespace k8s.io tasks kill --signal TERM");
        kill.arg(self.container).try_run().map(drop)
    }

    fn read_proc_file(&self, file: &str) -> Result<String> {
        Node::Host.command("cat").arg(format!("/proc/{}/{file}", self.pid)).try_run()
    }
}
