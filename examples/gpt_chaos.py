"""Kills one of the job's own workers, for `gpt.py --chaos`."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm import tqdm


def with_a_kill(steps: Iterable[int], at: int) -> Iterator[int]:
    """Yields the steps, and kills the last rank's worker in one of them."""
    killed_at = None
    for step in steps:
        if step == at and killed_at is None:
            _kill_a_worker(step)
            killed_at = time.monotonic()
        elif step == at + 1 and killed_at is not None:
            seconds = time.monotonic() - killed_at
            tqdm.write(f"Step {at} is done, {seconds:.1f} s after the kill. No step was lost.")
        yield step


def _kill_a_worker(step: int) -> None:
    if "SHARDKEEP_COORDINATOR" not in os.environ:
        sys.exit("--chaos needs daemons. Use ./dev demo --chaos.")
    program = Path(sys.executable).with_name("shardkeep")
    status = json.loads(subprocess.check_output([program, "status", "--json"], timeout=30))
    if not (status["keeping"] or {}).get("twins"):
        sys.exit("--chaos needs twins. Use shardkeep run -n 2 --replicas 1.")
    victim = status["members"][-1]
    if victim["host"] != status["members"][0]["host"]:
        sys.exit("--chaos needs all ranks on one host.")
    tqdm.write(f"Killing rank {victim['rank']}'s worker in step {step}.")
    os.kill(victim["worker_pid"], signal.SIGKILL)
