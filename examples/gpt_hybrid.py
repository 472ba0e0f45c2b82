"""Trains a GPT with pipeline, tensor and data parallelism at once.

shardkeep run -n 8 examples/gpt_hybrid.py --pp 2 --mp 2 --checkpoint-dir ckpt
shardkeep run -n 2 examples/gpt_hybrid.py --pp 1 --mp 1 --checkpoint-dir ckpt --steps 60
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from gpt import positive, read_text
from gpt_model import GPT, Stage, token_loss
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep.torch as sk

CONTEXT, LAYERS, WIDTH, BYTES = 16, 4, 64, 256
BATCH, MICRO_BATCHES = 16, 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--pp", type=positive, default=2, choices=[1, 2, 4], help="pipeline stages")
    add(
        "--mp",
        type=positive,
        default=2,
        help="ranks that share each layer; the rest share the data",
    )
    add("--text", type=Path, help="a UTF-8 text file; by default Python's own reference manual")
    add("--steps", type=positive, default=30)
    add("--level", default="os_g", help="os, os_g or p_g_os")
    add("--checkpoint-dir", type=Path, help="save there at the end, and resume from there")
    return parser.parse_args()


def split_layers(stage: Stage, mesh: DeviceMesh) -> None:
    plan = {
        "tokens": RowwiseParallel(input_layouts=sk.Replicate()),
        "blocks.*.query_key_value": ColwiseParallel(output_layouts=sk.Replicate()),
        "blocks.*.attention_out": RowwiseParallel(input_layouts=sk.Replicate()),
        "blocks.*.mlp.0": ColwiseParallel(),
        "blocks.*.mlp.2": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=sk.Replicate()),
    }
    own = {path: style for path, style in plan.items() if hasattr(stage, path.split(".")[0])}
    parallelize_module(stage, mesh, own)


def main() -> None:
    arguments, job = parse_arguments(), sk.init()
    pp, mp = arguments.pp, arguments.mp
    if job.world_size % (pp * mp):
        sys.exit(f"{job.world_size} rank(s) do not make {pp} stage(s) of {mp}. Change -n.")
    mesh = sk.ProcessMesh(torch.arange(job.world_size).view(pp, -1, mp), ["pp", "dp", "mp"])
    index = mesh.get_local_rank("pp")
    text = read_text(arguments.text, CONTEXT).encode()
    windows = torch.tensor(list(text), device=job.device).unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(0)
    model = Stage(GPT(BYTES, CONTEXT, LAYERS, WIDTH, tied=False), index, pp).to(job.device)
    if mp > 1:
        split_layers(model, mesh["mp"].device_mesh)
    optimizer: Any = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    sk.group_sharded_parallel(
        model, optimizer, arguments.level, group=mesh["dp"], segment_size=1024
    )
    stage = PipelineStage(model, index, pp, job.device, group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=token_loss)

    for step in optimizer.steps(
        arguments.steps, track=[scheduler], checkpoint_dir=arguments.checkpoint_dir
    ):
        batch = windows[job.batch_indices(step, len(windows), BATCH)]
        losses: list[torch.Tensor] = []
        schedule.step(*[batch[:, :-1]] * stage.is_first, target=batch[:, 1:], losses=losses)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        # Only the last stage has losses.
        loss = pp * job.all_reduce(sum(part.item() for part in losses) / MICRO_BATCHES, "mean")
        if job.rank == 0:
            print(f"step {step}: loss {loss:.6f}, gradient norm {norm:.6f}")


if __name__ == "__main__":
    main()
