"""Races Shardkeep against DDP and FSDP2 on a Llama, with one rank on each GPU.

python -m bench.gpu_race FOLDER_OF_shardkeep DEVICE

It fails if a run does, or if the engines do not train the same model. A missed goal is no failure.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from bench.gpu_launch import Run, RunError, launch
from bench.llama import SHAPES, Llama
from bench.report import spread

TITLES = {
    "fsdp2": "FSDP2 at stage 2",
    "os_g": "Shardkeep at os_g",
    "fsdp2_3": "FSDP2 at stage 3",
    "p_g_os": "Shardkeep at p_g_os",
    "ddp": "DDP",
    "kept": "Shardkeep at os_g under steps()",
}
# Each of ours, and the FSDP2 that shards as much. steps() does more, and so it has no goal.
RIVALS = {"os_g": "fsdp2", "p_g_os": "fsdp2_3"}
STEP_GOAL, MEMORY_GOAL = 0.97, 1.0
ROUNDS = {"cuda": 3, "cpu": 1}
LOSS_TOLERANCE = 0.02  # As a share of the loss. The engines round to bfloat16 in different places.

Runs = Mapping[str, Sequence[Run]]


def say(finding: str) -> None:
    print(f"finding: {finding}", flush=True)


def race(
    run: Callable[[str, float], Run], rounds: int, seconds: float
) -> tuple[dict[str, list[Run]], dict[str, str]]:
    """Returns each engine's runs, and the errors. An engine that has failed does not run again.

    Every round starts with another engine, so that drift hits all alike. A round begins only if
    there is time for it.
    """
    end = time.monotonic() + seconds
    runs: dict[str, list[Run]] = {engine: [] for engine in TITLES}
    errors: dict[str, str] = {}
    for number in range(rounds):
        engines = [engine for engine in TITLES if engine not in errors]
        needed = 0.0
        for place, engine in enumerate(engines[number:] + engines[:number]):
            start = time.monotonic()
            print(f"Round {number + 1}: {TITLES[engine]}", flush=True)
            try:
                # A run may take twice its share, so that one which hangs leaves time to the rest.
                runs[engine].append(run(engine, (end - start) * 2 / (len(engines) - place + 1)))
                needed += time.monotonic() - start
            except RunError as error:
                errors[engine] = str(error)
        if time.monotonic() + 1.2 * needed > end:
            break
    return runs, errors


def ratios(runs: Runs, engine: str, other: str) -> list[float]:
    """Of the steps' lengths, within each round."""
    return [a.seconds / b.seconds for a, b in zip(runs[engine], runs[other], strict=False)]


def peak_of(runs: Runs, engine: str) -> float:
    return statistics.median(run.peak_bytes for run in runs[engine])


def figures(runs: Runs) -> Iterator[str]:
    for engine in (engine for engine in TITLES if runs[engine]):
        step = spread([1e3 * run.seconds for run in runs[engine]], ".1f")
        peak = peak_of(runs, engine) / 1e9
        yield f"{TITLES[engine]}: {step} ms a step, and {peak:.2f} GB at the peak"


def comparisons(runs: Runs) -> Iterator[str]:
    def judge(value: float, goal: float) -> str:
        return f"GPU goal: at most {goal:.2f}, {'met' if value <= goal else 'MISSED'}"

    for engine, rival in RIVALS.items():
        if steps := ratios(runs, engine, rival):
            memory = peak_of(runs, engine) / peak_of(runs, rival)
            verdict = judge(statistics.median(steps), STEP_GOAL)
            yield f"{engine} takes {spread(steps, '.3f')} of FSDP2's step ({verdict})"
            yield f"{engine} takes {memory:.3f} of FSDP2's memory ({judge(memory, MEMORY_GOAL)})"
    for engine, other in (("os_g", "ddp"), ("kept", "fsdp2")):
        if steps := ratios(runs, engine, other):
            yield f"{TITLES[engine]} takes {spread(steps, '.3f')} of the step of {TITLES[other]}"


def disagreements(runs: Runs) -> dict[str, str]:
    """The engines whose losses leave those of the first that has run."""
    every = [(engine, run.losses) for engine in TITLES for run in runs[engine]]
    return {
        engine: f"its losses are {losses}, and those of {TITLES[every[0][0]]} are {every[0][1]}"
        for engine, losses in every
        if not all(
            abs(own - first) <= LOSS_TOLERANCE * first
            for own, first in zip(losses, every[0][1], strict=True)
        )
    }


def introduce(device: str, ranks: int) -> None:
    shape = SHAPES[device]
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in Llama(shape).parameters())
    say(
        f"a Llama of {count / 1e6:,.1f}M parameters, {shape.rows * shape.length} tokens a step on "
        f"each rank, a world size of {ranks}, AdamW with clipping, and no compilation"
    )
    if device == "cpu":
        say("this is a rehearsal on the CPU, and its figures say nothing about a GPU")
        return
    say("memory is that of the whole card, with contexts, NCCL, caches and worker daemons")
    if ranks == 1:
        say(
            "on one card nothing is sharded or sent, and there is no twin. This compares only "
            "hooks, copies, clipping and the update; communication takes two cards or more"
        )


def main(programs: Path, device: str) -> None:
    # The GPU check says how long it will wait, and importing PyTorch has taken some of that.
    seconds = float(os.environ.get("GPU_CHECK_SECONDS", 600)) - 20
    ranks = torch.cuda.device_count() if device == "cuda" else 2
    introduce(device, ranks)
    runs, errors = race(
        lambda engine, limit: launch(engine, programs, device, ranks, limit),
        ROUNDS[device],
        seconds,
    )
    errors = disagreements(runs) | errors
    for finding in (*figures(runs), *comparisons(runs)):
        say(finding)
    for engine, error in errors.items():
        say(f"{TITLES[engine]} has FAILED: {error}")
    sys.exit(1 if errors else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
