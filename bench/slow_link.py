"""`train` across 1 Gbit/s: against the peers, and what each kind of overlap gains."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from bench.engines import ENGINES, IN_HALVES, PEERS
from bench.launch import Run
from bench.launch_on_link import launch_on_slow_link
from bench.report import Goal, print_table, spread
from bench.rounds import Rounds
from bench.stages import figures_of
from bench.workloads import WORKLOADS

# Each adds a change to the one before it, for which Paddle reports that gain.
CHANGES = {
    "serial": ("", 0.0),
    "reduce": ("Reduce overlap", 0.216),
    "os_g": ("Broadcast overlap", 0.086),
    "groups": ("Two broadcast groups", 0.025),
}
ENTRANTS = (*CHANGES, "ddp", "ddp_8", "zero", "fsdp2", "deepspeed")
STAGES = ("reduce", "broadcast")


def race(engines: Sequence[str], count: int) -> Rounds:
    rounds = Rounds(engines, count, lambda engine: launch_on_slow_link(engine, "link"))
    header, rows = rounds.table("`train` at 1 Gbit/s")
    print_table(header, rows.values())
    if rounds.has(*CHANGES):
        _print_changes(rounds)
    rounds.check_losses()
    return rounds


def measure_in_halves(count: int) -> list[Goal]:
    rounds = Rounds(list(IN_HALVES), count, lambda engine: launch_on_slow_link(engine, "link"))
    header, rows = rounds.table("`train` at 1 Gbit/s, in bfloat16")
    print_table(header, rows.values())
    rounds.check_losses(tolerance=0.1)  # One rounds the weights, and the other each product.
    ours, *peers = IN_HALVES
    ratios = rounds.ratios(ours, rounds.fastest(peers) or peers[0])
    return [Goal("1 Gbit/s, in bfloat16: `os_g` against DDP", ratios, 0.9)]


def _overlap(run: Run, stage: str) -> float:
    return figures_of(stage, run.scrapes, WORKLOADS["link"].steps).overlap


def _explained(before: Run, after: Run) -> float:
    """The seconds by which the exported figures say that a step has become shorter."""

    def exposed(run: Run) -> float:
        figures = (figures_of(stage, run.scrapes, WORKLOADS["link"].steps) for stage in STAGES)
        return sum(stage.busy * (1 - stage.overlap) for stage in figures)

    return exposed(before) - exposed(after)


def _pairs(rounds: Rounds, before: str, after: str) -> list[tuple[Run, Run]]:
    return list(zip(rounds.runs[before], rounds.runs[after], strict=True))


def _gains(rounds: Rounds, before: str, after: str) -> list[float]:
    return [ratio - 1 for ratio in rounds.ratios(before, after)]


def _print_changes(rounds: Rounds) -> None:
    rows = []
    for before, after in itertools.pairwise(CHANGES):
        title, paddles = CHANGES[after]
        pairs = _pairs(rounds, before, after)
        overlaps = (statistics.median(_overlap(run, stage) for _, run in pairs) for stage in STAGES)
        rows.append(
            [
                title,
                spread(_gains(rounds, before, after), "+.1%"),
                f"{paddles:+.1%}",
                ", ".join(f"{overlap:.2f}" for overlap in overlaps),
                f"{1e3 * statistics.median(b.seconds - a.seconds for b, a in pairs):.0f}",
                f"{1e3 * statistics.median(_explained(b, a) for b, a in pairs):.0f}",
            ]
        )
    ratios = "Overlap of reduce, broadcast"
    print_table(["Change", "Throughput", "Paddle's", ratios, "ms saved", "by the metrics"], rows)


def goals(rounds: Rounds) -> Iterator[Goal]:
    if rounds.has("serial", "os_g"):
        gains = _gains(rounds, "serial", "os_g")
        yield Goal("1 Gbit/s: throughput, overlap on against off", gains, 0.35, True, "+.0%")
    if rounds.has("os_g") and (peer := rounds.fastest(PEERS)):
        title = f"1 Gbit/s: {ENGINES['os_g'].title} against {ENGINES[peer].title}"
        yield Goal(title, rounds.ratios("os_g", peer), 0.8)
    if rounds.has(*CHANGES):
        errors = [
            [
                abs(b.seconds - a.seconds - _explained(b, a)) / a.seconds
                for b, a in _pairs(rounds, *pair)
            ]
            for pair in itertools.pairwise(CHANGES)
        ]
        worst = max(errors, key=statistics.median)
        yield Goal("1 Gbit/s: the metrics' error in a saving, as a share of a step", worst, 0.1)
