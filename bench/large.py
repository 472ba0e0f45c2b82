"""Trains a model from the meta device on four ranks, and measures the memory of each member."""

import collections
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from gpt_model import next_token_loss

from bench.launch import PROGRAMS, Words, samples_of, started, variables_for
from bench.workloads import WORKLOADS

RANKS = 4
WORKLOAD = WORKLOADS["tenfold"]
BYTES_PER_PARAMETER = 16  # Its weight, its gradient and Adam's two moments.


def initialise(module: torch.nn.Module) -> None:
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
        torch.nn.init.normal_(module.weight, std=0.02)
        if getattr(module, "bias", None) is not None:
            torch.nn.init.zeros_(module.get_parameter("bias"))
    elif isinstance(module, torch.nn.LayerNorm):
        module.reset_parameters()


def train(file: str) -> None:
    import shardkeep.torch as sk

    with torch.device("meta"):
        model = WORKLOAD.model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    sk.group_sharded_parallel(model, optimizer, "p_g_os", init_fn=initialise)
    losses = []
    for step in range(WORKLOAD.steps):
        loss = next_token_loss(model, WORKLOAD.batch(RANKS * step, sk.init().rank))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if sk.init().rank == 0:
        Path(file).write_text(json.dumps([sum(p.numel() for p in model.parameters()), losses]))


def _rank_of(process: psutil.Process) -> str | None:
    flags = [word for word in process.cmdline() if word.startswith("--rank=")]
    return flags[0].removeprefix("--rank=") if flags else process.environ().get("RANK")


def measure() -> None:
    """A member is a trainer and its worker."""
    peak = 0
    with tempfile.NamedTemporaryFile() as file:
        command: Words = [PROGRAMS / "shardkeep", "run", f"-n{RANKS}", __file__, file.name]
        with started(command, variables_for(memory=True)) as launcher:
            for sample in samples_of(launcher):
                sizes: collections.Counter[str | None] = collections.Counter()
                with contextlib.suppress(psutil.Error):
                    for process, size in sample.items():
                        sizes[_rank_of(process)] += size
                peak = max([peak, *sizes.values()])
        parameters, losses = json.load(file)
    print(
        f"large: {parameters / 1e6:.0f}M parameters on {RANKS} ranks, from the meta device. The "
        f"loss goes from {losses[0]:.2f} to {losses[-1]:.2f}.\nThe largest member peaks at "
        f"{peak / 2**20:.0f} MiB, {peak / parameters / BYTES_PER_PARAMETER:.0%} of the unsharded "
        "training state."
    )


if __name__ == "__main__":
    train(sys.argv[1])
