"""Draws the race."""

import statistics
from collections.abc import Mapping

from matplotlib.figure import Figure

from bench.engines import ENGINES, FLOOR, PEERS
from bench.launch import ROOT
from bench.rounds import Rounds

CHART = ROOT / "build/bench/race.png"
TITLES = {"link": "train at 1 Gbit/s"}


def draw(races: Mapping[str, Rounds]) -> None:
    heights = [len(rounds.runs) + 1 for rounds in races.values()]
    figure = Figure(figsize=(8, 0.8 + 0.27 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(races), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (workload, rounds) in zip(panels, races.items(), strict=True):
        times = {engine: rounds.milliseconds(engine) for engine in rounds.runs}
        for engine in sorted(times, key=lambda name: statistics.median(times[name]), reverse=True):
            low, median, high = (f(times[engine]) for f in (min, statistics.median, max))
            colour = "0.85" if engine == FLOOR else "0.6" if engine in PEERS else "tab:blue"
            title = ENGINES[engine].title.replace("`", "")
            bar = panel.barh(title, median, color=colour, xerr=[[median - low], [high - median]])
            panel.bar_label(bar, fmt="%.0f", padding=4)
        panel.set_title(TITLES.get(workload, workload), loc="left", fontweight="bold")
        panel.margins(x=0.08, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("ms a step, on CPUs: the median and the range of the rounds")
    CHART.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(CHART, dpi=90)
    print(f"The chart is in {CHART}.\n", flush=True)
