"""How each engine takes over a model. Each returns the module to call, and its optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from gpt_model import GPT
from torch import nn

from bench.workloads import RANKS

Engine = Callable[[GPT], tuple[nn.Module, torch.optim.Optimizer]]
ADAMW: dict[str, Any] = {"lr": 3e-4, "weight_decay": 0.1, "fused": True}

# Each engine imports only what it needs, since its memory is measured.


def shardkeep(model: GPT, level: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    import shardkeep.torch as sk

    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    return sk.group_sharded_parallel(model, optimizer, level)[:2]


def _replicate(model: GPT) -> nn.Module:
    dist.init_process_group("gloo")
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def ddp(model: GPT) -> tuple[nn.Module, torch.optim.Optimizer]:
    return _replicate(model), torch.optim.AdamW(model.parameters(), **ADAMW)


def zero_redundancy(model: GPT) -> tuple[nn.Module, torch.optim.Optimizer]:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    module = _replicate(model)
    return module, ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )


def fsdp2(model: GPT, stage: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=stage == 3)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)  # Backward needs these at once.
    return model, torch.optim.AdamW(model.parameters(), **ADAMW)


OURS: dict[str, Engine] = {
    level: functools.partial(shardkeep, level=level) for level in ("p_g_os", "os_g", "os")
}
PEERS: dict[str, Engine] = {
    "ddp": ddp,
    "zero": zero_redundancy,
    "fsdp2": functools.partial(fsdp2, stage=2),
    "fsdp2_3": functools.partial(fsdp2, stage=3),
}
ENGINES = OURS | PEERS
