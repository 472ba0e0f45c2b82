"""Runs one engine on one workload, in fresh processes."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from bench.engines import OURS
from bench.workloads import RANKS
from tools.hosts import two_hosts

ROOT = Path(__file__).resolve().parent.parent
DEADLINE_SECONDS = 900
# Keeps freed memory in the process, in huge pages. Every engine is at its fastest with this, and at
# its smallest without.
TUNED_MALLOC = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", f"trim_threshold={2**34}", "hugetlb=1")
)


@dataclass(frozen=True)
class Run:
    losses: list[float]  # Of all ranks, one after another.
    seconds: list[float]  # Of each timed step on rank 0.
    peak_bytes: int
    # torchrun imports PyTorch, and so costs the peers memory that has little to do with them.
    peak_bytes_without_launcher: int


def launcher_for(engine: str, transport: str) -> list[str]:
    programs = Path(sys.executable).parent
    if engine in OURS:
        return [str(programs / "shardkeep"), "run", f"-n{RANKS}", f"--transport={transport}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [str(programs / "torchrun"), f"--nproc-per-node={RANKS}", *meeting]


def _peaks_until_exit(launcher: psutil.Popen) -> tuple[int, int]:
    """Samples proportional set sizes, in whose sum memory that processes share counts once."""
    peak = peak_below = 0
    end = time.monotonic() + DEADLINE_SECONDS
    while launcher.poll() is None and time.monotonic() < end:
        with contextlib.suppress(psutil.Error):
            below = sum(child.memory_full_info().pss for child in launcher.children(recursive=True))
            peak = max(peak, below + launcher.memory_full_info().pss)
            peak_below = max(peak_below, below)
        time.sleep(0.01)
    return peak, peak_below


def variables_for(*, memory: bool = False) -> dict[str, str]:
    return {
        **os.environ,
        "GLIBC_TUNABLES": "" if memory else TUNED_MALLOC,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": f"{ROOT}:{ROOT}/examples",
    }


def launch(engine: str, workload: str, transport: str, *, for_memory: bool) -> Run:
    """Measures either time, under tuned malloc, or memory, whose sampling would cost time."""
    variables = variables_for(memory=for_memory)
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w") as log:
        trainer = [str(ROOT / "bench/trainer.py"), engine, workload, directory]
        command = launcher_for(engine, transport) + trainer
        with psutil.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT) as launcher:
            try:
                peaks = _peaks_until_exit(launcher) if for_memory else (0, 0)
                if launcher.wait(DEADLINE_SECONDS) != 0:
                    sys.exit(f"{engine} failed on {workload}:\n{Path(log.name).read_text()}")
            finally:
                if launcher.poll() is None:
                    launcher.terminate()
        ranks = [json.loads(Path(directory, f"{rank}.json").read_text()) for rank in range(RANKS)]
    return Run([loss for rank in ranks for loss in rank["losses"]], ranks[0]["seconds"], *peaks)


def run_on_slow_link(ranks: int, script: list[str]) -> None:
    """Runs that many ranks on each of two hosts, with 1 Gbit/s between them."""
    variables = variables_for() | {"GLOO_SOCKET_IFNAME": "wire"}
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts())
        except PermissionError as error:
            sys.exit(f"{error}. Run this as root, or choose other --workloads.")
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        programs, address = Path(sys.executable).parent, f"{hosts[0].address}:7400"

        def start(*words: str | Path) -> subprocess.Popen[bytes]:
            process = subprocess.Popen(words, env=variables, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        state = Path(stack.enter_context(tempfile.TemporaryDirectory()), "state.db")
        coordinator = programs / "shardkeep-coordinator", f"--listen={address}", f"--state={state}"
        start(*hosts[0].prefix, *coordinator)
        launchers = []
        for node, host in enumerate(hosts):
            host.limit_wire("1gbit")
            flags = f"-n{ranks}", "--nnodes=2", f"--node-rank={node}", "--job=bench"
            run = programs / "shardkeep", "run", *flags, f"--coordinator={address}"
            launchers.append(start(*host.prefix, *run, *script))
        if any(launcher.wait(DEADLINE_SECONDS) for launcher in launchers):
            log.seek(0)
            sys.exit(f"{script[0]} failed:\n{log.read()}")
