"""Runs engines in turns, and compares them within each round."""

import operator
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence

from tqdm import tqdm

from bench.engines import ENGINES, FLOOR
from bench.launch import Run
from bench.report import spread

LOSS_TOLERANCE = 1e-3


class Rounds:
    def __init__(self, engines: Sequence[str], count: int, launch: Callable[[str], Run]) -> None:
        self.runs: dict[str, list[Run]] = {engine: [] for engine in engines}
        # Every round has every engine, and starts with another, so that drift hits all alike.
        turns = [
            engines[(first + place) % len(engines)]
            for first in range(count)
            for place in range(len(engines))
        ]
        for engine in tqdm(turns, leave=False, disable=None):
            self.runs[engine].append(launch(engine))

    def has(self, *engines: str) -> bool:
        return all(engine in self.runs for engine in engines)

    def seconds(self, engine: str) -> list[float]:
        return [run.seconds for run in self.runs[engine]]

    def milliseconds(self, engine: str) -> list[float]:
        return [1e3 * seconds for seconds in self.seconds(engine)]

    def ratios(self, engine: str, other: str) -> list[float]:
        return list(map(operator.truediv, self.seconds(engine), self.seconds(other)))

    def fastest(self, engines: Iterable[str]) -> str | None:
        present = filter(self.has, engines)
        return min(
            present, key=lambda engine: statistics.median(self.seconds(engine)), default=None
        )

    def table(self, title: str) -> tuple[list[str], dict[str, list[str]]]:
        """The header, and each engine's row: its step, and how much of that `os_g` takes."""
        header = [title, "ms a step"]
        rows = {
            name: [ENGINES[name].title, spread(self.milliseconds(name), ".0f")]
            for name in self.runs
        }
        if self.has("os_g"):
            header.append("`os_g` takes of that")
            for name, row in rows.items():
                row.append("" if name == "os_g" else spread(self.ratios("os_g", name)))
        return header, rows

    def check_losses(self, tolerance: float = LOSS_TOLERANCE) -> None:
        """Exits unless all engines have trained the same model."""
        losses = [run.losses for name, runs in self.runs.items() if name != FLOOR for run in runs]
        gap = max((max(step) - min(step) for step in zip(*losses, strict=True)), default=0)
        print(f"The losses of all runs differ by at most {gap:.1e}.\n", flush=True)
        if not gap <= tolerance:
            sys.exit("the engines do not train the same model.")
