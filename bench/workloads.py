"""What the engines race on."""

from dataclasses import dataclass

import torch
from gpt_model import GPT

RANKS = 2


@dataclass(frozen=True)
class Workload:
    rows: int  # On each rank.
    length: int
    steps: int  # That are timed in one run.
    warm_up: int = 3
    # By default the model has 50M parameters.
    vocabulary: int = 16384
    layers: int = 8
    width: int = 640
    heads: int | None = None

    def model(self) -> GPT:
        torch.manual_seed(0)
        return GPT(self.vocabulary, 128, self.layers, self.width, heads=self.heads)

    def batch(self, step: int, rank: int) -> torch.Tensor:
        """Tokens of a skewed distribution, so that there is something to learn."""
        generator = torch.Generator().manual_seed(step * RANKS + rank)
        uniform = torch.rand(self.rows, self.length + 1, generator=generator)
        return (uniform**8 * self.vocabulary).long()


WORKLOADS = {
    "sync": Workload(rows=1, length=16, steps=12),  # Mostly communication and update.
    "muon": Workload(rows=1, length=16, steps=2, warm_up=1),  # It is `sync`, with fewer steps.
    "feed": Workload(rows=1, length=16, steps=24, warm_up=12),  # A subscriber joins early on.
    "train": Workload(rows=2, length=128, steps=6),  # Mostly forward and backward.
    "link": Workload(rows=2, length=128, steps=4, warm_up=2),  # The same, at 1 Gbit/s.
    "demo": Workload(rows=4, length=32, steps=100, vocabulary=65, layers=2, width=384),
    # Its time goes to each tensor, and not to each element.
    "deep": Workload(rows=1, length=8, steps=40, vocabulary=256, layers=48, width=32, heads=2),
    "tenfold": Workload(rows=1, length=16, steps=3, warm_up=2, layers=25, width=1280),
    "tiny": Workload(rows=1, length=16, steps=50, vocabulary=64, layers=1, width=16),
    # By their numbers of tensors.
    "thousand": Workload(rows=1, length=16, steps=12, vocabulary=64, layers=83, width=16),
    "ten_thousand": Workload(rows=1, length=16, steps=4, vocabulary=64, layers=833, width=16),
}
# Two replicas of two stages, with a row in each micro-batch. The steps are those of one turn.
PIPELINE = Workload(rows=4, length=32, steps=5, vocabulary=8192, width=384)
