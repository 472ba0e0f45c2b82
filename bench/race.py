"""Races Shardkeep against its peers, and its goals. docs/performance.md gives the method."""

import argparse
import os
from collections.abc import Callable

from bench import (
    chart,
    faults,
    feed,
    growth,
    large,
    muon,
    one_host,
    pipeline,
    scale,
    slow_link,
    update,
)
from bench.engines import ENGINES
from bench.launch import BENCH_PROGRAMS
from bench.report import Goal, print_goals
from bench.rounds import Rounds


def _update_kernel(rounds: int) -> list[Goal]:
    shares = update.measure(str(BENCH_PROGRAMS / "update_kernel"), "cpu", rounds).shares
    return [Goal("The update kernel, of a copy's bandwidth", shares, 0.85, True, ".0%")]


# What is not a race of all engines. Each takes the number of rounds.
OTHERS: dict[str, Callable[[int], list[Goal] | None]] = {
    "muon": muon.measure,
    "link_halves": slow_link.measure_in_halves,
    "kernel": _update_kernel,
    "scale": scale.measure,
    "growth": growth.measure,
    "large": lambda _: large.measure(),
    "faults": faults.measure,
    "feed": feed.measure,
    "pipeline": pipeline.measure,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "./dev bench",
        description=__doc__,
        epilog="engines:\n" + "\n".join(f"  {name:<17}{e.title}" for name, e in ENGINES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, workloads = parser.add_argument, [*one_host.ENTRANTS, "link", *OTHERS]
    add("--workloads", nargs="+", choices=workloads, default=workloads, help="all by default")
    add("--engines", nargs="+", choices=ENGINES, metavar="NAME", help="in place of a race's own")
    add("--rounds", type=int, metavar="N", default=3, help="runs of each engine; 3 by default")
    add("--transport", choices=["shm", "gloo"], default="shm", help="Shardkeep's, on one host")
    add("--no-memory", action="store_true", help="measure only time on `sync`")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    if os.geteuid() != 0 and {"link", "link_halves", "pipeline"} & set(arguments.workloads):
        parser.error("a slow link takes root. Run this as root, or choose other --workloads.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    chosen = list(dict.fromkeys(arguments.engines or ()))
    races: dict[str, Rounds] = {}
    goals: list[Goal] = []
    for workload in dict.fromkeys(arguments.workloads):
        if workload in OTHERS:
            goals += OTHERS[workload](arguments.rounds) or []
        elif workload == "link":
            races[workload] = slow_link.race(chosen or slow_link.ENTRANTS, arguments.rounds)
            goals += slow_link.goals(races[workload])
        else:
            engines = chosen or one_host.ENTRANTS[workload]
            memory = workload == "sync" and not arguments.no_memory
            races[workload] = one_host.race(
                workload, engines, arguments.rounds, arguments.transport, memory
            )
            if arguments.transport == "shm":
                goals += one_host.goals(workload, races[workload])
    if races:
        chart.draw(races)
    print_goals(goals)


if __name__ == "__main__":
    main()
