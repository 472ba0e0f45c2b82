"""Gradient merge under a pipeline on a slow link: fusion, half-precision reduce, optimizer cast."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from bench.launch import ROOT
from bench.launch_on_link import run_on_slow_link
from bench.workloads import PIPELINE

Results = dict[str, dict[str, list[float]]]
CHART = ROOT / "build/bench/pipeline.png"
LOSS_TOLERANCE = 0.02  # All round to bfloat16, each in other places.


def plot(results: Results) -> None:
    baseline, *others = results
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    panels = figure.subplots(1, len(others), sharey=True, squeeze=False)[0]
    for panel, name in zip(panels, others, strict=True):
        panel.plot(results[baseline]["losses"], color="0.7", linewidth=4, label=baseline)
        panel.plot(results[name]["losses"], linewidth=1.2, label=name)
        panel.set_xlabel("step")
        panel.legend(frameon=False)
    panels[0].set_ylabel("loss")
    CHART.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(CHART, dpi=90)


def measure(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "results.json")
        run_on_slow_link(2, [str(ROOT / "bench/pipeline_trainer.py"), str(2 * rounds), str(file)])
        results: Results = json.loads(file.read_text())
    baseline, tokens = results["baseline"], 2 * PIPELINE.rows * PIPELINE.length
    print(f"{'pipeline':<18}{'tokens/s':>10}{'gain':>10}{'by round':>22}{'loss gap':>10}")
    gaps = []
    for name, own in results.items():
        gains = [b / s - 1 for b, s in zip(baseline["seconds"], own["seconds"], strict=True)]
        gaps.append(max(abs(b - x) for b, x in zip(baseline["losses"], own["losses"], strict=True)))
        print(
            f"{name:<18}{tokens / statistics.median(own['seconds']):>10.0f}"
            f"{statistics.median(gains):>+10.1%}{f'{min(gains):+.1%} to {max(gains):+.1%}':>22}"
            f"{gaps[-1]:>10.1e}"
        )
    plot(results)
    print(f"The goal for all together is +14.2%. The losses are plotted in {CHART}.\n", flush=True)
    if max(gaps) > LOSS_TOLERANCE:
        sys.exit("the pipeline's variants do not train the same model.")
