"""Figures over rounds, goals, and the Markdown tables that they are printed in."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


def spread(rounds: Sequence[float], form: str = ".2f") -> str:
    """The median, and the range if there is one."""
    median = format(statistics.median(rounds), form)
    return f"{median} ({min(rounds):{form}} to {max(rounds):{form}})" if rounds[1:] else median


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


@dataclass(frozen=True)
class Goal:
    title: str
    rounds: Sequence[float]
    limit: float
    at_least: bool = False
    form: str = ".2f"

    def row(self) -> list[str]:
        median = statistics.median(self.rounds)
        met = median >= self.limit if self.at_least else median <= self.limit
        limit = f"{'≥' if self.at_least else '≤'} {self.limit:{self.form}}"
        return [self.title, limit, spread(self.rounds, self.form), "met" if met else "**missed**"]


def print_goals(goals: Sequence[Goal]) -> None:
    if goals:
        print_table(["What", "Goal", "Measured", ""], (goal.row() for goal in goals))
