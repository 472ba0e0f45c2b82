"""1,024 simulated workers against the real coordinator. Their program is in bench/swarm."""

import json
import math
import os
import resource
import select
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.launch import BENCH_PROGRAMS, DEADLINE_SECONDS, PROGRAMS
from bench.report import Goal, print_table, spread

WORKERS = 1024
LEVELS = math.ceil(math.log(WORKERS, 8))  # Of their vote tree, with eight children to a member.
ROUND_TRIP = 200e-6  # That a network between hosts is taken to add.
LEASE_SECONDS = 60  # A thousand workers that share a few cores wait long for their turn.


def cpu_seconds_of_children() -> float:
    """Counts those that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_swarm(workers: int) -> dict[str, float]:
    """Returns the seconds of each phase, and those of processor time on either side."""
    cpu_at_start = cpu_seconds_of_children()
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory() as folder, open(reading) as ready:
        flags = ["--listen=127.0.0.1:0", f"--state={Path(folder, 'state.db')}", "--log-level=error"]
        flags += [f"--lease={LEASE_SECONDS}", f"--ready-fd={writing}"]
        command = [str(PROGRAMS / "shardkeep-coordinator"), *flags]
        with subprocess.Popen(command, pass_fds=[writing]) as coordinator:
            os.close(writing)
            try:
                if not select.select([ready], [], [], DEADLINE_SECONDS)[0]:
                    sys.exit("the coordinator has not started.")
                swarm = [str(BENCH_PROGRAMS / "swarm"), ready.readline().strip(), str(workers)]
                result = subprocess.run(swarm, capture_output=True, timeout=DEADLINE_SECONDS)
                cpu_after_swarm = cpu_seconds_of_children()
            finally:
                coordinator.terminate()
    if result.returncode != 0:
        sys.exit(f"the swarm has failed:\n{result.stderr.decode()}")
    return dict(
        json.loads(result.stdout),
        swarm_cpu=cpu_after_swarm - cpu_at_start,
        coordinator_cpu=cpu_seconds_of_children() - cpu_after_swarm,
    )


def measure(rounds: int) -> list[Goal]:
    runs = [run_swarm(WORKERS) for _ in range(rounds)]
    seconds = {phase: [run[phase] for run in runs] for phase in runs[0]}
    titles = {
        "form": "Register, offer, accept and meet",
        "keep": "Begin `steps()`, with twins",
        "reform": "Re-form, once a loss is known",
        "vote": f"A vote, with all {WORKERS} on this machine",
        "one_level": "A vote of one level: a root, eight children and a witness",
        "coordinator_cpu": "Processor time in all, of the coordinator",
        "swarm_cpu": "Processor time in all, of the workers",
    }
    rows = (
        [title, spread([1e3 * s for s in seconds[phase]], ".1f")] for phase, title in titles.items()
    )
    print_table([f"{WORKERS} workers", "ms"], rows)
    on_paper = LEVELS * statistics.median(seconds["one_level"]) + (LEVELS + 1) * ROUND_TRIP
    print(
        f"On hosts of their own, a vote would take {LEVELS} such levels, and {LEVELS + 1} round "
        f"trips of {ROUND_TRIP * 1e6:.0f} µs: {on_paper * 1e3:.1f} ms, or {on_paper:.2%} of a "
        "step of one second.\n"
    )
    return [
        Goal(f"{WORKERS} workers: seconds to form a group", seconds["form"], 5),
        Goal(f"{WORKERS} workers: seconds to re-form after a loss", seconds["reform"], 1.5),
    ]
