"""Draws the README's picture, from a run in which a worker is killed.

PYTHONPATH=examples shardkeep run -n 2 --replicas 1 bench/picture.py
"""

import pydoc_data.topics
import time
from pathlib import Path

import torch
from gpt_chaos import with_a_kill
from gpt_model import GPT, next_token_loss
from matplotlib.figure import Figure

import shardkeep.torch as sk

PICTURE = Path(__file__).resolve().parents[1] / "docs/recovery.png"
STEPS, KILLED_IN, CONTEXT = 300, 100, 32


def draw(ends: list[float], losses: list[float]) -> None:
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    left, right = figure.subplots(1, 2)
    seconds = [end - ends[0] for end in ends]
    left.plot(seconds, range(STEPS))
    left.set(xlabel="seconds", ylabel="steps done")
    left.annotate(
        "a worker is killed",
        (seconds[KILLED_IN - 1], KILLED_IN),
        (0, 2 * KILLED_IN),
        arrowprops={"arrowstyle": "->"},
    )
    right.plot(losses, linewidth=1)
    right.axvline(KILLED_IN, color="0.6", linestyle=":")
    right.set(xlabel="step", ylabel="loss")
    for panel in (left, right):
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, dpi=90)


def main() -> None:
    job = sk.init()
    text = "".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, 1)
    model = GPT(128, CONTEXT, layers=2, width=384)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    sk.group_sharded_parallel(model, optimizer, "os_g")
    ends, losses = [0.0] * STEPS, [0.0] * STEPS
    steps = optimizer.steps(STEPS)  # type: ignore[attr-defined]
    for step in with_a_kill(steps, KILLED_IN) if job.rank == 0 else steps:
        loss = next_token_loss(model, windows[job.batch_indices(step, len(windows), 8)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends[step], losses[step] = time.monotonic(), loss.item()
    if job.rank == 0:
        draw(ends, losses)


if __name__ == "__main__":
    main()
