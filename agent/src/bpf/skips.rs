//! Counts the execs for which the kernel skipped both programs of the `kill` backend.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::{fs, mem};

use anyhow::{Context, Result};
use aya::programs::ProgramFd;
use palisade_ebpf::KillProgram;

use crate::linux::sys::SharedMemory;

/// The two programs of the `kill` backend on Linux 7.0 and later.
pub struct KillProgramPair {
    classic: ProgramFd,
    btf: ProgramFd,
    shared: Arc<SharedMemory>,
    counter: MissCounter,
}

impl KillProgramPair {
    pub(super) fn new([classic, btf]: [ProgramFd; 2], shared: Arc<SharedMemory>) -> Self {
        Self { classic, btf, shared, counter: MissCounter::default() }
    }

    /// Makes `program` ignore every exec, so that a self-test covers the other program alone.
    pub fn disable_program(&self, program: KillProgram) {
        self.shared.disabled_program.set(program as u64);
    }

    /// Enables both programs, and restarts the count of missed execs.
    pub fn enable_programs(&mut self) -> Result<()> {
        self.shared.disabled_program.set(0);
        self.counter = MissCounter::new(self.read_counts()?);
        Ok(())
    }

    /// Returns the number of execs that neither program checked. An exec is included from the
    /// second call after it.
    pub fn count_missed_execs(&mut self) -> Result<u64> {
        let counts = self.read_counts()?;
        Ok(self.counter.update_count(counts))
    }

    fn read_counts(&self) -> Result<SkipCounts> {
        Ok(SkipCounts {
            classic_skips: read_skip_count(&self.classic)?,
            btf_skips: read_skip_count(&self.btf)?,
            unstamped_execs: self.shared.unstamped_execs.get(),
        })
    }
}

fn read_skip_count(program: &ProgramFd) -> Result<u64> {
    let path = format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd());
    let info = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    let field = info.lines().find_map(|line| line.strip_prefix("recursion_misses:"));
    Ok(field.with_context(|| format!("{path} has no recursion_misses"))?.trim().parse()?)
}

/// The kernel's counters, which include the execs of the whole machine.
#[derive(Clone, Copy, Default)]
struct SkipCounts {
    classic_skips: u64,
    btf_skips: u64,
    /// The skips of the classic program after which the BTF program ran.
    unstamped_execs: u64,
}

#[derive(Default)]
struct MissCounter {
    initial: SkipCounts,
    previous: SkipCounts,
    missed_execs: u64,
}

impl MissCounter {
    fn new(initial: SkipCounts) -> Self {
        Self { initial, previous: initial, missed_execs: 0 }
    }

    /// Uses the classic program's skips of the previous call, because the exec of a newer skip may
    /// not have reached the BTF program yet.
    fn update_count(&mut self, counts: SkipCounts) -> u64 {
        let previous = mem::replace(&mut self.previous, counts);
        let unchecked = (previous.classic_skips - self.initial.classic_skips)
            .saturating_sub(counts.unstamped_execs - self.initial.unstamped_execs)
            .min(counts.btf_skips - self.initial.btf_skips);
        self.missed_execs = self.missed_execs.max(unchecked);
        self.missed_execs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample is `[classic_skips, btf_skips, unstamped_execs]`. The first is the initial one.
    fn count_misses(samples: &[[u64; 3]]) -> Vec<u64> {
        let to_counts = |&[classic_skips, btf_skips, unstamped_execs]: &[u64; 3]| SkipCounts {
            classic_skips,
            btf_skips,
            unstamped_execs,
        };
        let mut counter = MissCounter::new(to_counts(&samples[0]));
        samples[1..].iter().map(|sample| counter.update_count(to_counts(sample))).collect()
    }

    #[test]
    fn ignores_skips_that_the_other_program_covered() {
        assert_eq!(count_misses(&[[0; 3], [3, 500, 2], [3, 500, 3], [3, 900, 3]]), [0, 0, 0]);
    }

    #[test]
    fn counts_skip_of_both_programs_and_never_decreases() {
        assert_eq!(count_misses(&[[0; 3], [3, 9, 1], [3, 9, 1], [8, 9, 6]]), [0, 2, 2]);
    }

    #[test]
    fn excludes_execs_of_the_self_test() {
        assert_eq!(count_misses(&[[1, 1, 40], [2, 2, 40], [2, 2, 40]]), [0, 1]);
    }
}
