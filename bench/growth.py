"""Whether time and memory grow faster than the work: with parameters, tensors and steps."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from gpt_model import next_token_loss

from bench.engines import ENGINES
from bench.launch import launch, launcher_for, started, variables_for
from bench.report import Goal, print_table
from bench.rounds import Rounds
from bench.workloads import WORKLOADS, Workload

PAIRS = {"parameters": ("sync", "tenfold"), "tensors": ("thousand", "ten_thousand")}
LONG_RUN = Workload(rows=1, length=4, steps=10_000, vocabulary=64, layers=1, width=16)
LOOKS = (2_000, 6_000, 10_000)  # By the first, the timeline's ring is full.


def _work_of(workload: str, unit: str) -> int:
    with torch.device("meta"):
        parameters = list(WORKLOADS[workload].model().parameters())
    return len(parameters) if unit == "tensors" else sum(p.numel() for p in parameters)


def _peak_of(workload: str) -> int:
    return launch("os_g", workload, for_memory=True).peak_bytes


def _compare(unit: str, count: int, floor: int) -> list[Goal]:
    """Memory counts from `floor`, the bytes that a job takes with next to no model."""
    small, large = PAIRS[unit]
    rounds = Rounds([small, large], count, lambda workload: launch("os_g", workload))
    work = {name: _work_of(name, unit) for name in (small, large)}
    peaks = {name: _peak_of(name) - floor for name in (small, large)}
    rows = (
        [f"{work[name]:,}", f"{statistics.median(rounds.milliseconds(name)):.0f}", f"{peak >> 20}"]
        for name, peak in peaks.items()
    )
    print_table([unit.capitalize(), "ms a step", f"Peak MiB above {floor >> 20}"], rows)
    factor = work[large] / work[small]
    return [
        Goal(f"Ten times the {unit}: time", rounds.ratios(large, small), factor, form=".1f"),
        Goal(f"Ten times the {unit}: memory", [peaks[large] / peaks[small]], factor, form=".1f"),
    ]


def _train_long(file: str) -> None:
    """Rank 0 looks at all of its launcher's processes."""
    import shardkeep.torch as sk

    training, rank = ENGINES["twin"].take_over(LONG_RUN.model()), sk.init().rank
    looks = []
    for step in training.steps(LONG_RUN.steps):
        training.learn(next_token_loss(training.module, LONG_RUN.batch(step, rank)))
        if rank == 0 and step + 1 in LOOKS:
            processes = psutil.Process().parents()[0].children(recursive=True)
            memory = sum(process.memory_full_info().pss for process in processes)
            looks.append([memory, sum(process.num_fds() for process in processes)])
    if rank == 0:
        Path(file).write_text(json.dumps(looks))


def _watch_long_run() -> list[Goal]:
    with tempfile.NamedTemporaryFile() as file:
        with started([*launcher_for("twin"), __file__, file.name], variables_for(memory=True)):
            pass
        memory, descriptors = zip(*json.load(file), strict=True)
    looks = zip(LOOKS, memory, descriptors, strict=True)
    rows = ([f"{steps:,}", f"{size / 2**20:.1f}", f"{count}"] for steps, size, count in looks)
    print_table(["After steps", "MiB", "Descriptors"], rows)
    span = f"From step {LOOKS[0]:,} to {LOOKS[-1]:,}"
    return [
        Goal(f"{span}: memory", [memory[-1] / memory[0] - 1], 0.005, form="+.1%"),
        Goal(f"{span}: descriptors", [descriptors[-1] - descriptors[0]], 0, form="+.0f"),
    ]


def measure(rounds: int) -> list[Goal]:
    floor = _peak_of("tiny")
    return [*(goal for unit in PAIRS for goal in _compare(unit, rounds, floor)), *_watch_long_run()]


if __name__ == "__main__":
    _train_long(sys.argv[1])
