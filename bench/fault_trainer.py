"""One rank of a run that saves or is killed: fault_trainer.py ENGINE WHAT DIRECTORY.

Rank 0 appends each step and the time of its beginning to DIRECTORY/log.
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from gpt_model import next_token_loss

from bench.engines import ADAMW, ENGINES
from bench.workloads import WORKLOADS

SAVE_EVERY = 10
STEPS = {"save": 4 * SAVE_EVERY, "kill": 2 * SAVE_EVERY}


def steps_of_fsdp2(module: Any, optimizer: Any, total: int, folder: Path) -> Iterator[int]:
    """Saves in the background, and resumes, as PyTorch's tutorial does."""
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(module, optimizer), strict=True))

    saving: Any = torch.distributed.new_group()  # So that its collectives stay off the training's.
    first = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if first:
        loaded = state()
        checkpoint.load(loaded, checkpoint_id=folder / str(first))  # type: ignore[attr-defined]
        set_state_dict(
            module,
            optimizer,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
        )
    future: Any = None
    for step in range(first, total):
        if step > first and step % SAVE_EVERY == 0:
            if future is not None:
                future.result()
            future = checkpoint.async_save(  # type: ignore[attr-defined]
                state(), checkpoint_id=folder / str(step), process_group=saving
            )
        yield step
    if future is not None:
        future.result()


def main(engine: str, what: str, directory: str) -> None:
    workload, folder = WORKLOADS["sync"], Path(directory)
    model = workload.model()
    if what == "start":
        import shardkeep.torch  # noqa: F401

        torch.optim.AdamW(model.parameters(), **ADAMW)
        (folder / "log").write_text(f"0 {time.monotonic()}\n")
        return
    training = ENGINES[engine].take_over(model)
    module, optimizer = training.module, training.optimizer
    (folder / f"{os.environ['RANK']}.pid").write_text(str(os.getpid()))
    if engine == "fsdp2":
        steps = steps_of_fsdp2(module, optimizer, STEPS[what], folder / "ckpt")
    else:
        saves = {"checkpoint_dir": folder / "ckpt", "checkpoint_every": SAVE_EVERY}
        steps = optimizer.steps(STEPS[what], **saves if what == "save" else {})
    rank = int(os.environ["RANK"])
    for step in steps:
        if rank == 0:
            with (folder / "log").open("a") as log:
                log.write(f"{step} {time.monotonic()}\n")
        training.learn(next_token_loss(module, workload.batch(step, rank)))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
