"""Runs one engine of the race on a GPU in fresh processes, and watches its memory from outside."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

PEERS = ("ddp", "fsdp2", "fsdp2_3")
SAMPLE_SECONDS = 0.02

Process = subprocess.Popen[bytes]


class RunError(Exception):
    """The run's own output says more."""


@dataclass(frozen=True)
class Run:
    seconds: float  # Of a step.
    losses: list[float]  # Of the first rank.
    peak_bytes: int


class CardGauge:
    """The memory that the fullest card has lost since this was made, to any process or library."""

    def __init__(self) -> None:
        self._free = [torch.cuda.mem_get_info(i)[0] for i in range(torch.cuda.device_count())]

    def __call__(self, processes: Sequence[Process]) -> int:
        return max(free - torch.cuda.mem_get_info(i)[0] for i, free in enumerate(self._free))


def family_of(processes: Sequence[Process]) -> list[int]:
    """Those of the processes that still run, followed by their descendants."""
    family = [process.pid for process in processes if process.poll() is None]
    for pid in family:
        with contextlib.suppress(OSError):
            family += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return family


def host_gauge(processes: Sequence[Process]) -> int:
    """Stands in for a card's in a rehearsal: the resident memory of the largest process."""
    pages = 0
    for pid in family_of(processes):
        with contextlib.suppress(OSError):
            pages = max(pages, int(Path(f"/proc/{pid}/statm").read_text().split()[1]))
    return pages * os.sysconf("SC_PAGE_SIZE")


def start(engine: str, programs: Path, device: str, ranks: int, folder: str) -> list[Process]:
    trainer = [sys.executable, "-m", "bench.gpu_trainer", engine, device, folder]
    # Each rank has a card of its own. That variable would make NCCL use sockets between them.
    variables = {name: value for name, value in os.environ.items() if name != "SHARDKEEP_SHARE_GPU"}
    if engine not in PEERS:
        launcher = [str(programs / "shardkeep"), "run", f"-n{ranks}", f"--device={device}"]
        return [subprocess.Popen([*launcher, *trainer], env=variables)]
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(ranks)}
    return [subprocess.Popen(trainer, env=variables | {"RANK": str(r)}) for r in range(ranks)]


def stop(processes: Sequence[Process]) -> None:
    """Sends SIGABRT first, on which a trainer that hangs prints where each of its threads is."""
    for pid in reversed(family_of(processes)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGABRT)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
        process.kill()


def launch(engine: str, programs: Path, device: str, ranks: int, seconds: float) -> Run:
    """Raises RunError if the run fails, or takes longer than `seconds`."""
    gauge = CardGauge() if device == "cuda" else host_gauge
    peak, end = 0, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        processes = start(engine, programs, device, ranks, folder)
        try:
            while (codes := {process.poll() for process in processes}) != {0}:
                if failures := codes - {0, None}:
                    raise RunError(f"a process ended with code {failures.pop()}")
                if time.monotonic() > end:
                    raise RunError(f"it did not end within {seconds:.0f} s")
                peak = max(peak, gauge(processes))
                time.sleep(SAMPLE_SECONDS)
        finally:
            stop(processes)
        result = json.loads(Path(folder, "0.json").read_text())
    return Run(result["seconds"], result["losses"], peak)
