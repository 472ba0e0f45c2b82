"""One rank of one run: trainer.py ENGINE WORKLOAD DIRECTORY. The loop is the same for all."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from gpt_model import next_token_loss

from bench.engines import ENGINES
from bench.stages import Scrape, scrape_own_worker
from bench.workloads import WORKLOADS


def main(engine: str, workload_name: str, directory: str) -> None:
    rank, workload = int(os.environ["RANK"]), WORKLOADS[workload_name]
    training = ENGINES[engine].take_over(workload.model())
    losses, starts = [], []
    scrapes: list[Scrape] = []
    # A step ends where the next begins, so work that an engine puts off is counted all the same.
    for step in training.steps(workload.warm_up + workload.steps + 1):
        starts.append(time.perf_counter())
        if step in (workload.warm_up, workload.warm_up + workload.steps):
            scrapes.append(scrape_own_worker())
        loss = next_token_loss(training.module, workload.batch(step, rank))
        training.learn(loss)
        losses.append(loss.item())
    result = {"losses": losses, "starts": starts[workload.warm_up :], "scrapes": scrapes}
    Path(directory, f"{rank}.json").write_text(json.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
