"""Runs execs on CPU 0 from a real-time task, which preempts WORKER_COUNT idle-priority tasks.

Usage: exec_load.py WORKER_COUNT ROUND_COUNT

Prints one line `PATH EXIT_CODE COUNT` for each result of each task.
"""

import os
import select
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator

ROUND_PATHS = ["/unlisted"] * 4 + ["/allowed", "/script"]
SLEEP_SECONDS = 0.0005


def run_programs(paths: Iterable[str]) -> None:
    """Runs each of `paths` through vfork, and prints the results."""
    results: Counter[tuple[str, int]] = Counter()
    for path in paths:
        _, status = os.waitpid(os.posix_spawn(path, [path], {}), 0)
        results[path, os.waitstatus_to_exitcode(status)] += 1
    for (path, exit_code), count in results.items():
        os.write(sys.stdout.fileno(), f"{path} {exit_code} {count}\n".encode())


def generate_rounds(round_count: int) -> Iterator[str]:
    """Sleeps before each exec, so that the wake-up preempts a lower-priority task."""
    for path in ROUND_PATHS * round_count:
        time.sleep(SLEEP_SECONDS)
        yield path


def repeat_until_readable(path: str, descriptor: int) -> Iterator[str]:
    while not select.select([descriptor], [], [], 0)[0]:
        yield path


def start_worker(stop_reader: int, stop_writer: int) -> int:
    """Forks a task that runs the unlisted program until the pipe is closed. Returns its PID."""
    if pid := os.fork():
        return pid
    os.close(stop_writer)
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    run_programs(repeat_until_readable("/unlisted", stop_reader))
    os._exit(0)


def main() -> None:
    worker_count, round_count = map(int, sys.argv[1:])
    os.sched_setaffinity(0, {0})
    stop_reader, stop_writer = os.pipe()
    workers = [start_worker(stop_reader, stop_writer) for _ in range(worker_count)]
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    run_programs(generate_rounds(round_count))
    os.close(stop_writer)
    statuses = [os.waitpid(pid, 0)[1] for pid in workers]
    sys.exit(any(statuses))


main()
