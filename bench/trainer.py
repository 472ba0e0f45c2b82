"""One rank of one run: trainer.py ENGINE WORKLOAD DIRECTORY. The loop is the same for all."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from gpt_model import next_token_loss

from bench.engines import ENGINES
from bench.workloads import WORKLOADS

WARM_UP_STEPS = 4


def main(engine: str, workload_name: str, directory: str) -> None:
    rank, workload = int(os.environ["RANK"]), WORKLOADS[workload_name]
    module, optimizer = ENGINES[engine](workload.model())
    losses, seconds = [], []
    # A step ends where the next begins, so work that an engine puts off is counted all the same.
    start = time.perf_counter()
    for step in range(WARM_UP_STEPS + workload.steps):
        loss = next_token_loss(module, workload.batch(step, rank))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        previous, start = start, time.perf_counter()
        seconds.append(start - previous)
    result = {"losses": losses, "seconds": seconds[WARM_UP_STEPS:]}
    Path(directory, f"{rank}.json").write_text(json.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
