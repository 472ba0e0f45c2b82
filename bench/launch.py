"""Runs one engine on one workload, in fresh processes, on one host."""

import contextlib
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.engines import ENGINES
from bench.stages import Scrape
from bench.workloads import RANKS

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = Path(sys.executable).parent
BENCH_PROGRAMS = ROOT / "build/python/bin"
# Apart from the rest, since Hugging Face's libraries import DeepSpeed if they find it.
PEER_PACKAGES = sysconfig.get_path("purelib", "venv", {"base": f"{sys.prefix}/peers"})
DEADLINE_SECONDS = 900
# Keeps freed memory in the process, in huge pages. Every engine is at its fastest with this, and at
# its smallest without.
TUNED_MALLOC = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", f"trim_threshold={2**34}", "hugetlb=1")
)

Words = Sequence[str | Path]


@dataclass(frozen=True)
class Run:
    losses: list[float]  # Of all ranks, one after another.
    seconds: float  # Of the median step on rank 0.
    scrapes: list[Scrape]  # Of its worker, before and after the timed steps.
    peak_bytes: int = 0
    # torchrun imports PyTorch, and so costs the peers memory that has little to do with them.
    peak_bytes_without_launcher: int = 0


def launcher_for(engine: str, transport: str = "shm") -> list[str]:
    if (flags := ENGINES[engine].flags) is not None:
        chosen = flags or [f"--transport={transport}"]
        return [str(PROGRAMS / "shardkeep"), "run", f"-n{RANKS}", *chosen]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [str(PROGRAMS / "torchrun"), f"--nproc-per-node={RANKS}", *rendezvous]


def variables_for(*, memory: bool = False) -> dict[str, str]:
    return {
        **os.environ,
        "DS_ACCELERATOR": "cpu",
        "GLIBC_TUNABLES": "" if memory else TUNED_MALLOC,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": f"{ROOT}:{ROOT}/examples:{PEER_PACKAGES}",
    }


@contextlib.contextmanager
def started(
    command: Words, variables: dict[str, str], *, ends: bool = True
) -> Iterator[psutil.Popen]:
    """Leaving waits for a program that `ends`, and exits with its output if it has failed."""
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
            if ends and process.wait(DEADLINE_SECONDS) != 0:
                log.seek(0)
                sys.exit(f"{subprocess.list2cmdline(command)} has failed:\n{log.read()}")
        finally:
            if process.poll() is None:
                process.terminate()


def samples_of(launcher: psutil.Popen) -> Iterator[dict[psutil.Process, int]]:
    """The proportional set sizes below it, in whose sum memory that they share counts once."""
    end = time.monotonic() + DEADLINE_SECONDS
    while launcher.poll() is None and time.monotonic() < end:
        time.sleep(0.01)
        try:
            sizes = {p: p.memory_full_info().pss for p in launcher.children(recursive=True)}
        except psutil.Error:
            continue
        yield sizes


def read_run(directory: str, *peaks: int) -> Run:
    ranks = [json.loads(Path(directory, f"{rank}.json").read_text()) for rank in range(RANKS)]
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ranks[0]["starts"]))
    losses = [loss for rank in ranks for loss in rank["losses"]]
    if not all(map(math.isfinite, losses)):
        sys.exit(f"a run has diverged. Its losses are {losses}.")
    return Run(losses, seconds, ranks[0]["scrapes"], *peaks)


def launch(engine: str, workload: str, transport: str = "shm", *, for_memory: bool = False) -> Run:
    """Measures either time, under tuned malloc, or memory, whose sampling would cost time."""
    peak = peak_below = 0
    with tempfile.TemporaryDirectory() as directory:
        trainer = [str(ROOT / "bench/trainer.py"), engine, workload, directory]
        command = launcher_for(engine, transport) + trainer
        with started(command, variables_for(memory=for_memory)) as launcher:
            for sizes in samples_of(launcher) if for_memory else ():
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(sizes.values()) + launcher.memory_full_info().pss)
                peak_below = max(peak_below, sum(sizes.values()))
        return read_run(directory, peak, peak_below)
