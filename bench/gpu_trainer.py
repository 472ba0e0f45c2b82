"""One rank of one run of the race on a GPU: python -m bench.gpu_trainer ENGINE DEVICE FOLDER.

The loop is the same for all engines. Each computes in bfloat16, and keeps float32 masters.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.llama import COMPUTE, SHAPES, Llama

WARM_UP = 4
TIMED = {"cuda": 12, "cpu": 2}


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.1, fused=True)


def join_peers(device_type: str, folder: Path) -> torch.device:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{folder}/rendezvous", world_size=size, rank=rank)
    return device


def build(device: torch.device) -> Llama:
    torch.manual_seed(0)
    with device:
        return Llama(SHAPES[device.type])


def under_ddp(device: torch.device) -> tuple[nn.Module, Any]:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model = nn.parallel.DistributedDataParallel(
        build(device), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    if device.type == "cuda" and dist.get_world_size() > 1:  # One rank would only pay for casts.
        model.register_comm_hook(None, bf16_compress_hook)
    return model, adamw(model)


def under_fsdp2(device: torch.device, reshard: bool) -> tuple[nn.Module, Any]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = build(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    # Summing gradients in bfloat16 is less exact than Shardkeep's way, and is FSDP2 at its fastest.
    policy = MixedPrecisionPolicy(param_dtype=COMPUTE, reduce_dtype=COMPUTE)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    return model, adamw(model)


def under_shardkeep(level: str) -> tuple[nn.Module, Any]:
    import shardkeep.torch as sk

    model = build(sk.init().device)
    return sk.group_sharded_parallel(model, adamw(model), level, param_dtype=COMPUTE)[:2]


def take_over(engine: str, device_type: str, folder: Path) -> tuple[nn.Module, Any]:
    if engine == "ddp":
        return under_ddp(join_peers(device_type, folder))
    if engine in ("fsdp2", "fsdp2_3"):
        return under_fsdp2(join_peers(device_type, folder), reshard=engine == "fsdp2_3")
    return under_shardkeep("os_g" if engine == "kept" else engine)


def main(engine: str, device_type: str, folder: Path) -> None:
    rank, timed = int(os.environ["RANK"]), TIMED[device_type]
    model, optimizer = take_over(engine, device_type, folder)
    total = WARM_UP + timed + 1
    batches = [SHAPES[device_type].batch(step, rank).to(device_type) for step in range(total)]
    losses, marks = [], []
    for step in (optimizer.steps if engine == "kept" else range)(total):
        loss = model(batches[step])
        # The clock is read only twice, so that the host may run ahead in between. It is read once
        # a forward has ended, which has needed all the work that an engine puts off after a step.
        if step in (WARM_UP, WARM_UP + timed):
            loss.item()
            marks.append(time.perf_counter())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    result = {"seconds": (marks[1] - marks[0]) / timed, "losses": torch.stack(losses).tolist()}
    (folder / f"{rank}.json").write_text(json.dumps(result))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
