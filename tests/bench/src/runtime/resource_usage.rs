//! Memory and CPU usage of Palisade's processes, read from the host node's `/proc`.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use palisade_tests::{BlockingApi, Node};
use xtask::cluster::Kubectl;
use xtask::workspace::{AGENT, CONTROLLER};

use super::workload;
use crate::measurement::Measurement;

const IDLE_WINDOW: Duration = Duration::from_secs(30);
const GUARD_PATH_PATTERN: &str = "/opt/nri/plugins/*";
const MIB: f64 = 1024.0 * 1024.0;

/// Measures the agent's memory and idle CPU. The 100 benchmark containers must be running.
pub fn measure_agent() -> Result<Vec<Measurement>> {
    let agents = find_pids(&format!("/{AGENT}"))?;
    let agent = agents.first().context("no agent process found on the host node")?;

    let (start, cpu_before) = (Instant::now(), read_cpu_microseconds(agent)?);
    thread::sleep(IDLE_WINDOW);
    let cpu_delta = read_cpu_microseconds(agent)? - cpu_before;
    let millicores = cpu_delta / 1e3 / start.elapsed().as_secs_f64();

    let rss = read_rss_bytes(agent)?;
    let maps = sum_map_bytes(&run_on_host(&format!("cat /proc/{agent}/fdinfo/* || true"))?);
    ensure!(maps > 0.0, "the agent has no open BPF map");
    let guards = find_pids(GUARD_PATH_PATTERN)?;
    let guard = read_rss_bytes(guards.first().context("no guard process found")?)?;
    Ok(vec![
        Measurement::new(
            "agent, guard and maps, 100 containers",
            (rss + guard + maps) / MIB,
            "MiB",
        )
        .with_max_target(16.0)
        .with_baseline(94.0),
        Measurement::new("  the agent's RSS", rss / MIB, "MiB"),
        Measurement::new("  the guard's RSS", guard / MIB, "MiB"),
        Measurement::new("  BPF maps", maps / MIB, "MiB"),
        Measurement::new("agent CPU when idle", millicores, "millicores")
            .with_max_target(1.0)
            .with_baseline(2.0),
    ])
}

/// Returns the total CPU time and run queue wait time of the agent and the guard, in milliseconds.
pub fn read_scheduler_times() -> Result<[f64; 2]> {
    let mut totals = [0.0; 2];
    for pid in find_pids(&format!("/{AGENT}"))?.iter().chain(&find_pids(GUARD_PATH_PATTERN)?) {
        for thread in run_on_host(&format!("cat /proc/{pid}/task/*/schedstat"))?.lines() {
            for (total, nanoseconds) in totals.iter_mut().zip(thread.split(' ')) {
                *total += nanoseconds.parse::<f64>()? / 1e6;
            }
        }
    }
    Ok(totals)
}

pub fn measure_controller(kubectl: &Kubectl, api: &BlockingApi) -> Result<Measurement> {
    eprintln!("Creating 1,000 policies");
    workload::create_policies_up_to(kubectl, api, 1000)?;
    let replicas = find_pids(&format!("/{CONTROLLER}"))?;
    let sizes = replicas.iter().map(|pid| read_rss_bytes(pid)).collect::<Result<Vec<_>>>()?;
    let max_rss = sizes.into_iter().reduce(f64::max).context("no controller process found")?;
    Ok(Measurement::new("controller RSS, 1,000 policies", max_rss / MIB, "MiB")
        .with_max_target(32.0)
        .with_baseline(94.0))
}

fn run_on_host(script: &str) -> Result<String> {
    Node::Host.command("sh -c").arg(script).try_run()
}

/// Returns the PIDs of the processes whose executable matches the glob pattern `executable`.
fn find_pids(executable: &str) -> Result<Vec<String>> {
    // `find` fails if a process exits during the search.
    let links = run_on_host(&format!("find /proc/[0-9]*/exe -lname '{executable}' || true"))?;
    Ok(links.lines().filter_map(|link| link.split('/').nth(2)).map(str::to_owned).collect())
}

fn read_rss_bytes(pid: &str) -> Result<f64> {
    let usage = run_on_host(&format!("cat /proc/{pid}/smaps_rollup"))?;
    Ok(parse_field(&usage, "Rss:").context("smaps_rollup has no Rss")? * 1024.0)
}

/// Returns the CPU time of the cgroup of `pid`, which includes threads that have exited.
fn read_cpu_microseconds(pid: &str) -> Result<f64> {
    let mount = "$(findmnt --noheadings --first-only --types cgroup2 --output TARGET)";
    let stat = run_on_host(&format!("cat {mount}$(sed -n s/^0:://p /proc/{pid}/cgroup)/cpu.stat"))?;
    parse_field(&stat, "usage_usec").context("cpu.stat has no usage_usec")
}

/// Sums the locked memory of the distinct BPF maps in a process's concatenated `fdinfo` files.
fn sum_map_bytes(fdinfo: &str) -> f64 {
    let map =
        |info| Some((parse_field(info, "map_id:")?.to_bits(), parse_field(info, "memlock:")?));
    fdinfo.split("pos:").filter_map(map).collect::<BTreeMap<_, _>>().values().sum()
}

/// Parses the number after `key` on the first line of `text` that starts with `key`.
fn parse_field(text: &str, key: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_each_map_once_and_ignores_programs() {
        let map = |id: u32, bytes: u32| format!("pos:\t0\nmemlock:\t{bytes}\nmap_id:\t{id}\n");
        let program = "pos:\t0\nmemlock:\t8192\nprog_id:\t7\n";
        assert_eq!(sum_map_bytes(&(map(1, 100) + program + &map(2, 20) + &map(1, 100))), 120.0);
    }
}
