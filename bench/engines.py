"""How each engine takes over a model. docs/performance.md lists the settings."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from gpt_model import muon_and_adamw
from torch import nn

from bench.bfloat16 import widen_products
from bench.workloads import RANKS

ADAMW: dict[str, Any] = {"lr": 3e-4, "weight_decay": 0.1, "fused": True}
MAX_NORM = 1.0


@dataclass
class Training:
    """The stock loop."""

    module: nn.Module
    optimizer: Any

    def steps(self, count: int) -> Iterable[int]:
        return range(count)

    def learn(self, loss: Any) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.module.parameters(), MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class KeptTraining(Training):
    def steps(self, count: int) -> Iterable[int]:
        return self.optimizer.steps(count)  # type: ignore[no-any-return]


class DeepSpeedTraining(Training):
    """DeepSpeed takes only a loop of its own."""

    def learn(self, loss: Any) -> None:
        engine: Any = self.module
        engine.backward(loss)
        engine.step()


class TrainingWithSeveral(Training):
    """`optimizer` is a list."""

    def learn(self, loss: Any) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.module.parameters(), MAX_NORM)
        for optimizer in self.optimizer:
            optimizer.step()
            optimizer.zero_grad()


class NoTraining(Training):
    def learn(self, loss: Any) -> None:
        loss.backward()
        self.module.zero_grad()


@dataclass(frozen=True)
class Engine:
    title: str
    take_over: Callable[[Any], Training]
    flags: tuple[str, ...] | None = None  # For `shardkeep run`. None is a peer, under torchrun.


# Each engine imports only what it needs, since its memory is measured.


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), **ADAMW)


def _ours(
    title: str, level: str, *flags: str, loop: type[Training] = Training, **options: Any
) -> Engine:
    def take_over(model: nn.Module) -> Training:
        import shardkeep.torch as sk

        return loop(*sk.group_sharded_parallel(model, _adamw(model), level, **options)[:2])

    return Engine(title, take_over, flags)


def _replicate(model: nn.Module, megabytes: int | None = None) -> Any:
    dist.init_process_group("gloo")
    return nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, bucket_cap_mb=megabytes
    )


def ddp(model: nn.Module, megabytes: int | None = None) -> Training:
    return Training(_replicate(model, megabytes), _adamw(model))


def in_halves(model: nn.Module) -> Training:
    widen_products()
    halves: dict[str, Any] = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.bfloat16}
    return _ours("", "os_g", **halves).take_over(model)


def ddp_in_halves(model: nn.Module, megabytes: int | None = None) -> Training:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    widen_products()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    module = _replicate(model, megabytes)
    module.register_comm_hook(None, bf16_compress_hook)
    return Training(module, _adamw(model))


def _compiled(engine: str, model: Any) -> Training:
    # FSDP2 runs its hooks around the compiled code only if that is the forward pass alone.
    for block in model.blocks:
        if ENGINES[engine].flags is None:
            block.forward = torch.compile(block.forward, fullgraph=True)
        else:
            block.compile(fullgraph=True)
    return ENGINES[engine].take_over(model)


def muon_optimizers(model: Any) -> list[torch.optim.Optimizer]:
    widen_products()
    options = dict(ADAMW)
    return muon_and_adamw(model, options.pop("lr"), **options)


def muon(model: nn.Module) -> Training:
    import shardkeep.torch as sk

    return TrainingWithSeveral(
        *sk.group_sharded_parallel(model, muon_optimizers(model), "os_g")[:2]
    )


def ddp_with_muon(model: nn.Module) -> Training:
    return TrainingWithSeveral(_replicate(model), muon_optimizers(model))


def at_a_small_rate(model: nn.Module) -> Training:
    """Trains as reinforcement learning does."""
    import shardkeep.torch as sk

    widen_products()
    optimizer = _adamw(model)
    optimizer.param_groups[0]["lr"] = 1e-6
    sk.group_sharded_parallel(model, optimizer, "os_g", param_dtype=torch.bfloat16)
    return KeptTraining(model, optimizer)


def zero_redundancy(model: nn.Module) -> Training:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    module = _replicate(model)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
    )
    return Training(module, optimizer)


def fsdp2(model: Any, stage: int) -> Training:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=stage == 3)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)  # Backward needs these at once.
    return Training(model, _adamw(model))


def deepspeed(model: nn.Module, stage: int) -> Training:
    import deepspeed

    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_NORM,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**7},
    }
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, optimizer=_adamw(model), config=config
    )
    return DeepSpeedTraining(engine, optimizer)


FLOOR = "alone"  # It learns nothing.
ENGINES = {
    "os": _ours("Shardkeep `os`", "os"),
    "os_g": _ours("Shardkeep `os_g`", "os_g"),
    "p_g_os": _ours("Shardkeep `p_g_os`", "p_g_os"),
    "p_g_os_all": _ours("`p_g_os` with every tensor sharded", "p_g_os", segment_size=0),
    "gloo": _ours("`os_g` over Gloo", "os_g", "--transport=gloo"),
    "kept": _ours("`os_g` under `steps()`", "os_g", loop=KeptTraining, replicas=0),
    "twin": _ours("`os_g` with a twin", "os_g", loop=KeptTraining, replicas=1),
    "serial": _ours(
        "`os_g` without overlap", "os_g", reduce_overlap=False, broadcast_overlap=False
    ),
    "reduce": _ours("`os_g` with reduce overlap only", "os_g", broadcast_overlap=False),
    "groups": _ours("`os_g` with two broadcast groups", "os_g", broadcast_groups=2),
    "ddp": Engine("DDP", ddp),
    "ddp_8": Engine("DDP, buckets of 8 MB", functools.partial(ddp, megabytes=8)),
    "ddp_100": Engine("DDP, buckets of 100 MB", functools.partial(ddp, megabytes=100)),
    "zero": Engine("DDP + ZeroRedundancyOptimizer", zero_redundancy),
    "fsdp2": Engine("FSDP2, stage 2", functools.partial(fsdp2, stage=2)),
    "fsdp2_3": Engine("FSDP2, stage 3", functools.partial(fsdp2, stage=3)),
    "deepspeed": Engine("DeepSpeed, stage 2", functools.partial(deepspeed, stage=2)),
    "deepspeed_3": Engine("DeepSpeed, stage 3", functools.partial(deepspeed, stage=3)),
    FLOOR: Engine("Forward and backward alone", lambda model: NoTraining(model, None)),
}
PEERS = tuple(name for name, engine in ENGINES.items() if engine.flags is None and name != FLOOR)
# Each of the next two sets trains another way, and so races only within itself.
WITH_MUON = {
    "muon": Engine("Shardkeep `os_g` with Muon", muon, ()),
    "ddp_muon": Engine("DDP with Muon", ddp_with_muon),
}
IN_HALVES = {
    "halves": Engine("`os_g` in bfloat16", in_halves, ()),
    "ddp_halves": Engine("DDP with autocast and its bfloat16 hook", ddp_in_halves),
    "ddp_halves_8": Engine(
        "The same, buckets of 8 MB", functools.partial(ddp_in_halves, megabytes=8)
    ),
}
COMPILED = {
    "p_g_os_compiled": Engine("`p_g_os`, compiled", functools.partial(_compiled, "p_g_os"), ()),
    "fsdp2_compiled": Engine("FSDP2, stage 3, compiled", functools.partial(_compiled, "fsdp2_3")),
}
ENGINES |= WITH_MUON | IN_HALVES | COMPILED
ENGINES["small_rate"] = Engine("`os_g` in bfloat16, at a rate of 1e-6", at_a_small_rate, ())
