"""Races Shardkeep against its peers. docs/performance.md gives the method."""

import argparse
import itertools
import operator
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable

from tqdm import tqdm

from bench import faults, large, pipeline
from bench.engines import ENGINES, OURS, PEERS
from bench.launch import Run, launch
from bench.workloads import WORKLOADS

LOSS_TOLERANCE = 1e-3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./dev bench", description=__doc__)
    add, workloads = parser.add_argument, [*WORKLOADS, "large", "faults", "pipeline"]
    add("--workloads", nargs="+", choices=workloads, default=workloads)
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    add("--rounds", type=int, choices=range(1, 101), metavar="N", default=3)
    add("--transport", choices=["shm", "gloo"], default="shm", help="Shardkeep's")
    add("--no-memory", action="store_true", help="measure only time")
    return parser.parse_args()


def race(arguments: argparse.Namespace, workload: str) -> bool:
    """Prints the workload's table, and returns whether all losses agree."""
    engines = list(dict.fromkeys(arguments.engines))
    # Every round has every engine, and starts with another, so that drift hits all alike.
    turns = [
        (engines[(first + place) % len(engines)], False)
        for first in range(arguments.rounds)
        for place in range(len(engines))
    ]
    turns += [] if arguments.no_memory else [(engine, True) for engine in engines]
    runs: list[Run] = []
    times: dict[str, list[float]] = defaultdict(list)
    peaks: dict[str, Run] = {}
    for engine, for_memory in tqdm(turns, workload, leave=False, disable=None):
        runs.append(launch(engine, workload, arguments.transport, for_memory=for_memory))
        if for_memory:
            peaks[engine] = runs[-1]
        else:
            times[engine].append(statistics.median(runs[-1].seconds))
    print_table(workload, times, peaks)
    gap: float = max(
        max(step) - min(step) for step in zip(*(run.losses for run in runs), strict=True)
    )
    print(f"The losses of all runs differ by at most {gap:.1e}.\n", flush=True)
    return gap <= LOSS_TOLERANCE


def print_table(workload: str, times: dict[str, list[float]], peaks: dict[str, Run]) -> None:
    sizes = {
        engine: (run.peak_bytes / 2**20, run.peak_bytes_without_launcher / 2**20)
        for engine, run in peaks.items()
    }

    def row(name: str, rounds: list[float], memory: Iterable[float], digits: int) -> None:
        spread = f"{min(rounds):.{digits}f} to {max(rounds):.{digits}f}"
        start = f"{name:<18}{statistics.median(rounds):>10.{digits}f}{spread:>16}"
        print(start + "".join(f"{size:>18.{digits}f}" for size in memory))

    header = f"{workload:<18}{'ms a step':>10}{'by round':>16}"
    print(header + (f"{'peak MiB':>18}{'without launcher':>18}" if sizes else ""))
    for engine, rounds in times.items():
        row(engine, [seconds * 1e3 for seconds in rounds], sizes.get(engine, ()), 0)
    for ours, peer in itertools.product(OURS, PEERS):
        if ours in times and peer in times:
            memory = map(operator.truediv, sizes.get(ours, ()), sizes.get(peer, ()))
            row(
                f"{ours} / {peer}", list(map(operator.truediv, times[ours], times[peer])), memory, 2
            )


def main() -> None:
    arguments = parse_arguments()
    raced = [workload for workload in arguments.workloads if workload in WORKLOADS]
    disagreeing = [workload for workload in raced if not race(arguments, workload)]
    if "large" in arguments.workloads:
        large.measure()
    if "faults" in arguments.workloads:
        faults.measure(arguments.rounds)
    if "pipeline" in arguments.workloads:
        pipeline.measure(arguments.rounds)
    if disagreeing:
        sys.exit(f"the engines do not train the same model on {', '.join(disagreeing)}.")


if __name__ == "__main__":
    main()
