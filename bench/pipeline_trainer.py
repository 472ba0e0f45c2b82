"""One rank of the pipeline benchmark: pipeline_trainer.py ROUNDS FILE. The variants take turns."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from gpt_model import GPT, Stage, token_loss
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import shardkeep.torch as sk
from bench.bfloat16 import widen_products
from bench.workloads import PIPELINE

MICRO_BATCHES = 4
BASELINE: dict[str, Any] = {"buffer_max_size": 0}
CHANGES: dict[str, dict[str, Any]] = {
    "fusion": {"buffer_max_size": 2**23},
    "half reduce": {"reduce_dtype": torch.bfloat16},
    "optimizer cast": {"param_dtype": torch.bfloat16},
}
TOGETHER = {key: value for change in CHANGES.values() for key, value in change.items()}
VARIANTS = {"baseline": {}, **CHANGES, "together": TOGETHER}


class Variant:
    def __init__(self, mesh: sk.ProcessMesh, options: dict[str, Any]) -> None:
        self.losses: list[float] = []
        self.seconds: list[float] = []  # For a step, by turn.
        self._replica, index = mesh.get_local_rank("dp"), mesh.get_local_rank("pp")
        # All compute in bfloat16. Without the optimizer's cast, each forward casts the weights.
        self._casts = "param_dtype" not in options
        torch.manual_seed(0)
        whole = GPT(PIPELINE.vocabulary, PIPELINE.length, PIPELINE.layers, PIPELINE.width, False)
        self._model = Stage(whole, index, 2)
        optimizer = torch.optim.AdamW(self._model.parameters(), lr=3e-4, weight_decay=0.1)
        self._optimizer = sk.group_sharded_parallel(
            self._model, optimizer, "os_g", group=mesh["dp"], **BASELINE | options
        )[1]
        if self._casts:
            vars(self._model)["forward"] = torch.autocast("cpu", torch.bfloat16)(
                self._model.forward
            )
        stage = PipelineStage(
            self._model, index, 2, torch.device("cpu"), group=mesh.get_group("pp")
        )
        self._schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=token_loss)

    def take_turn(self, steps: int) -> None:
        sk.init().barrier()
        start = time.perf_counter()
        for _ in range(steps):
            batch = PIPELINE.batch(len(self.losses), self._replica)
            losses: list[torch.Tensor] = []
            inputs = [batch[:, :-1]] if self._model.first else []
            self._schedule.step(*inputs, target=batch[:, 1:], losses=losses)
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self.losses.append(sum(loss.item() for loss in losses) / MICRO_BATCHES)
        self._optimizer.synchronize()
        sk.init().barrier()
        self.seconds.append((time.perf_counter() - start) / steps)


def main(rounds: int, file: Path) -> None:
    widen_products()
    job = sk.init()
    mesh = sk.ProcessMesh([[0, 1], [2, 3]], ["dp", "pp"])  # The data axis crosses the link.
    variants = [Variant(mesh, options) for options in VARIANTS.values()]
    for variant in variants:
        variant.take_turn(2)  # To warm up.
    for first in range(rounds):
        for place in range(len(variants)):
            variants[(first + place) % len(variants)].take_turn(PIPELINE.steps)
    results = {
        # Two of the four ranks have a loss.
        name: {"seconds": v.seconds[1:], "losses": [x / 2 for x in job.all_reduce(v.losses)]}
        for name, v in zip(VARIANTS, variants, strict=True)
    }
    if job.rank == 0:
        file.write_text(json.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
