"""What a kill and a checkpoint cost on `sync`. docs/performance.md gives the method."""

import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from bench.fault_trainer import SAVE_EVERY, WAITS_IN
from bench.launch import DEADLINE_SECONDS, PROGRAMS, ROOT, launcher_for, variables_for

KILLED_IN = SAVE_EVERY + 6  # By then FSDP2's checkpoint is whole.
# Each Hugging Face Trainer is launched as this engine is.
TRAINERS = {"stock_trainer": "ddp", "sharded_trainer": "os_g"}
TORCHRUN = "--max-restarts=1", "--monitor-interval=0.1"
Figures = dict[str, float]


class Job:
    def __init__(self, folder: Path, process: subprocess.Popen[bytes]) -> None:
        self.folder = folder
        self._process = process

    def log(self) -> list[tuple[int, float]]:
        path = self.folder / "log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(int(step), float(at)) for step, at in map(str.split, lines)]

    def wait_until(self, done: Callable[[], object]) -> None:
        end = time.monotonic() + DEADLINE_SECONDS
        while not done():
            if (self._process.poll() is not None and not done()) or time.monotonic() > end:
                sys.exit(f"a run has failed:\n{(self.folder / 'output').read_text()}")
            time.sleep(0.02)

    def is_idle(self) -> bool:
        """Returns whether the trainers wait to go on, and any spares have done their imports."""
        processes = psutil.Process(self._process.pid).children(recursive=True)

        def seconds_used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        if not self.log() or self.log()[-1][0] < WAITS_IN:
            return False
        before = seconds_used()
        time.sleep(1)
        return seconds_used() - before < 0.1

    def pid_of(self, victim: str) -> int:
        if victim == "trainer":
            return int((self.folder / "1.pid").read_text())
        address = (self.folder / "output").read_text().split("--coordinator ")[1].split()[0]
        program = PROGRAMS / "shardkeep"
        status = subprocess.check_output([program, "status", "--json", "--coordinator", address])
        return int(json.loads(status)["members"][1]["worker_pid"])


@contextlib.contextmanager
def running(engine: str, what: str, *flags: str) -> Iterator[Job]:
    launched = TRAINERS.get(engine, engine)
    launcher = [sys.executable] if what == "start" else [*launcher_for(launched), *flags]
    # Otherwise restarted ranks may find their predecessors' addresses in torchrun's store.
    variables = variables_for() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w") as output:
        command = [*launcher, str(ROOT / "bench/fault_trainer.py"), engine, what, folder]
        with subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process:
            try:
                yield Job(Path(folder), process)
            finally:
                process.terminate()


def cold_start() -> Figures:
    began = time.monotonic()
    with running("os_g", "start") as job:
        job.wait_until(job.log)
        return {"a trainer's cold start": job.log()[0][1] - began}


def kill(name: str, engine: str, victim: str, *flags: str) -> Figures:
    with running(engine, "kill", *flags) as job:
        if any(flag.startswith("--spares") for flag in flags):
            job.wait_until(job.is_idle)
        (job.folder / "go").touch()
        job.wait_until(lambda: job.log() and job.log()[-1][0] >= KILLED_IN - 2)
        pid = job.pid_of(victim)
        job.wait_until(lambda: job.log()[-1][0] >= KILLED_IN)
        step = statistics.median(
            b[1] - a[1] for a, b in itertools.pairwise(job.log()[3:SAVE_EVERY])
        )
        time.sleep(random.random() * step)
        os.kill(pid, signal.SIGKILL)
        killed = time.monotonic()

        def after() -> list[float]:
            """When each step that has begun since the kill was committed."""
            pairs = itertools.pairwise(job.log())
            return [b[1] for a, b in pairs if a[1] > killed and b[0] == a[0] + 1]

        job.wait_until(after)
        figures = {f"kill, {name}": after()[0] - killed, f"step, {name}": step}
        furthest = max(number for number, at in job.log() if at < killed)
        job.wait_until(lambda: job.log()[-1][0] > furthest + 1)
        past = next(at for number, at in job.log() if number > furthest and at >= after()[0])
        return figures | {f"caught up, {name}": past - killed}


def save(name: str, engine: str) -> Figures:
    """A checkpoint costs what the steps up to the next are slower than their last half."""
    with running(engine, "save") as job:
        job.wait_until(lambda: len(job.log()) == 4 * SAVE_EVERY)
        seconds = [b[1] - a[1] for a, b in itertools.pairwise(job.log())]
    costs = []
    for first in range(SAVE_EVERY - 1, len(seconds), SAVE_EVERY):
        period = seconds[first : first + SAVE_EVERY]
        calm = statistics.median(period[SAVE_EVERY // 2 :])
        costs.append(sum(period) - calm * len(period))
    return {f"checkpoint, {name}": statistics.median(costs)}


def measure(rounds: int) -> None:
    trials: list[Callable[[], Figures]] = [
        cold_start,
        lambda: kill("trainer restarted", "os_g", "trainer"),
        lambda: kill("trainer from a spare", "os_g", "trainer", "--spares=1"),
        lambda: kill("member replaced", "os_g", "worker", "--replicas=1"),
        lambda: kill("job shrinks", "os_g", "worker", "--replicas=1", "--min-members=1"),
        lambda: kill("torchrun and FSDP2", "fsdp2", "trainer", *TORCHRUN),
        lambda: kill("Trainer, stock", "stock_trainer", "trainer", *TORCHRUN),
        lambda: kill("Trainer, sharded", "sharded_trainer", "trainer"),
        lambda: kill("Trainer, sharded, two spares", "sharded_trainer", "trainer", "--spares=2"),
        lambda: save("Shardkeep", "os_g"),
        lambda: save("FSDP2 and async_save", "fsdp2"),
    ]
    figures: dict[str, list[float]] = defaultdict(list)
    for first in range(rounds):
        for trial in trials[first:] + trials[:first]:
            for name, seconds in trial().items():
                figures[name].append(seconds)
                print(f"{name}: {seconds:.2f} s", file=sys.stderr)
    print(f"{'faults':<44}{'seconds':>8}{'by round':>16}")
    for name, values in sorted(figures.items()):
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"{name:<44}{statistics.median(values):>8.2f}{spread:>16}")
