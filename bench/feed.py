"""Measures a subscriber that pulls at every step: its bytes, and what it costs the training."""

import contextlib
import os
import socket
import statistics
import tempfile
import time
from dataclasses import dataclass

import torch

import shardkeep.torch as sk
from bench.launch import PROGRAMS, ROOT, launcher_for, read_run, started, variables_for
from bench.report import Goal, print_table, spread
from bench.workloads import WORKLOADS

WORKLOAD = WORKLOADS["feed"]


@dataclass(frozen=True)
class Reading:
    share_of_bytes: float  # Of the median later pull, against the first.
    share_of_steps: float  # Of the timed steps, how many it has pulled.
    seconds: float  # Of the subscriber's own processor time, for each step.


def _read(coordinator: str, model: torch.nn.Module) -> Reading:
    marks = []
    with sk.subscribe(coordinator, "feed") as feed, contextlib.suppress(sk.JobEnded):
        steps = -1
        while True:
            before = feed.bytes_received
            steps = feed.pull(model, min_steps=steps + 1)
            marks.append((steps, feed.bytes_received - before, time.process_time()))
    timed = [mark for mark in marks[1:] if mark[0] >= WORKLOAD.warm_up]
    steps = timed[-1][0] - timed[0][0]
    later = statistics.median(size for _, size, _ in timed)
    return Reading(
        later / marks[0][1], (len(timed) - 1) / steps, (timed[-1][2] - timed[0][2]) / steps
    )


def _run(model: torch.nn.Module | None) -> tuple[float, Reading | None]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as directory:
        serving = [
            str(PROGRAMS / "shardkeep-coordinator"),
            "--listen",
            address,
            "--state",
            f"{directory}/db",
        ]
        job = [*launcher_for("small_rate"), "--coordinator", address, "--job", "feed"]
        job += [str(ROOT / "bench/trainer.py"), "small_rate", "feed", directory]
        with started(serving, variables_for(), ends=False), started(job, variables_for()):
            reading = None if model is None else _read(address, model)
        return read_run(directory).seconds, reading


def measure(count: int) -> list[Goal]:
    torch.set_num_threads(1)
    model, cores = WORKLOAD.model().bfloat16(), len(os.sched_getaffinity(0))
    alone: list[float] = []
    read: list[float] = []
    readings: list[Reading] = []
    for turn in range(2 * count):
        seconds, reading = _run(model if turn % 4 in (1, 2) else None)
        (read if reading else alone).append(seconds)
        readings += [reading] if reading else []
    columns = {
        "ms a step, alone": [1e3 * seconds for seconds in alone],
        "with a subscriber": [1e3 * seconds for seconds in read],
        "its own processor time": [1e3 * own.seconds for own in readings],
        "% of steps pulled": [100 * own.share_of_steps for own in readings],
    }
    print_table(list(columns), [[spread(column, ".0f") for column in columns.values()]])
    # The subscriber shares the job's cores, so its own time must lengthen a step by this much.
    costs = [
        (seconds - own.seconds / cores) / base - 1
        for seconds, own, base in zip(read, readings, alone, strict=True)
    ]
    return [
        Goal(
            "A later pull's bytes, of the first's",
            [r.share_of_bytes for r in readings],
            0.1,
            form=".1%",
        ),
        Goal("What a subscriber adds to a step, beyond its own time", costs, 0.1, form=".1%"),
    ]
