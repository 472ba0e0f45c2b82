"""One rank of a run that saves or is killed: fault_trainer.py ENGINE WHAT DIRECTORY.

Rank 0 appends each step and the time of its beginning to DIRECTORY/log.
"""

import importlib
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
WAITS_IN = 1  # A run that is to be killed waits in this step for the file DIRECTORY/go.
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


def begin(step: int, what: str, folder: Path) -> None:
    if os.environ["RANK"] == "0":
        with (folder / "log").open("a") as log:
            log.write(f"{step} {time.monotonic()}\n")
    while (what, step) == ("kill", WAITS_IN) and not (folder / "go").exists():
        time.sleep(0.05)


def train_with_trainer(sharded: bool, model: torch.nn.Module, what: str, folder: Path) -> None:
    """Saves Hugging Face's own checkpoints, and resumes from the last if there is one."""
    import transformers

    class WithLoss(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: torch.Tensor) -> tuple[torch.Tensor]:
            return (next_token_loss(self.model, input_ids),)

        def state_dict(self, *args: Any, **kwargs: Any) -> Any:
            """Safetensors refuses tied weights."""
            return {name: value.clone() for name, value in super().state_dict().items()}

    class Noting(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            begin(state.global_step, what, folder)

    arguments = transformers.TrainingArguments(
        str(folder / "output-dir"),
        per_device_train_batch_size=1,
        max_steps=STEPS[what],
        save_steps=SAVE_EVERY,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    rows = [{"input_ids": WORKLOADS["sync"].batch(row, 0)[0]} for row in range(2 * STEPS[what])]
    kind = importlib.import_module("shardkeep.hf" if sharded else "transformers").Trainer
    trainer = kind(WithLoss(), arguments, train_dataset=rows, callbacks=[Noting()])
    trainer.train(any(folder.glob("output-dir/checkpoint-*/trainer_state.json")))


def main(engine: str, what: str, directory: str) -> None:
    workload, folder = WORKLOADS["sync"], Path(directory)
    model = workload.model()
    if what == "start":
        import shardkeep.torch  # noqa: F401

        torch.optim.AdamW(model.parameters(), **ADAMW)
        (folder / "log").write_text(f"0 {time.monotonic()}\n")
        return
    (folder / f"{os.environ['RANK']}.pid").write_text(str(os.getpid()))
    if engine.endswith("_trainer"):
        train_with_trainer(engine == "sharded_trainer", model, what, folder)
        return
    training = ENGINES[engine].take_over(model)
    module, optimizer = training.module, training.optimizer
    if engine == "fsdp2":
        steps = steps_of_fsdp2(module, optimizer, STEPS[what], folder / "ckpt")
    else:
        saves = {"checkpoint_dir": folder / "ckpt", "checkpoint_every": SAVE_EVERY}
        steps = optimizer.steps(STEPS[what], **saves if what == "save" else {})
    rank = int(os.environ["RANK"])
    for step in steps:
        begin(step, what, folder)
        training.learn(next_token_loss(module, workload.batch(step, rank)))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
