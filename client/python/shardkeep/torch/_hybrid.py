"""Makes PyTorch's clipping and pipeline schedules do right by a model that is in several parts.

Neither asks a model what it wants, so one function of each is wrapped. Other models are not
affected, and neither is `torch.nn.utils.get_total_norm`, whose callers combine stages themselves.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardkeep import collectives
from shardkeep.core.groups import Groups
from shardkeep.errors import UsageError
from shardkeep.session import session
from shardkeep.torch._gradients import Gradients
from shardkeep.torch._manifest import Manifest
from shardkeep.torch._pieces import is_spread
from shardkeep.torch._stand_in import StandIn

_parts: "weakref.WeakSet[Gradients]" = weakref.WeakSet()


def clip_jointly(gradients: Gradients) -> None:
    """Makes `clip_grad_norm_` take one norm with the other stages' calls."""
    _parts.add(gradients)
    _wrap_total_norm()


@functools.cache
def _wrap_total_norm() -> None:
    stock = torch.nn.utils.clip_grad._get_total_norm

    @functools.wraps(stock)
    def total_norm(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        rest: list[torch.Tensor] = []
        joint: dict[Any, list[StandIn]] = {}
        for tensor in [tensors] if isinstance(tensors, torch.Tensor) else tensors:
            if isinstance(tensor, StandIn) and tensor.owner.has_parts:
                joint.setdefault(tensor.owner, []).append(tensor)
            else:
                rest.append(tensor)
        if not joint and not rest:
            joint = {gradients: [] for gradients in _parts if gradients.all_frozen()}
        if joint and float(args[0] if args else kwargs.get("norm_type", 2)) != 2:
            return stock(
                [tensor for tensors in joint.values() for tensor in tensors], *args, **kwargs
            )
        for owner, stand_ins in joint.items():
            norm = owner.native.joint_gradient_norm([stand_in._index for stand_in in stand_ins])
            rest.append(torch.tensor([norm], device=owner.device))
        return stock(rest, *args, **kwargs)

    torch.nn.utils.clip_grad._get_total_norm = total_norm


def follow_pipelines(around: Callable[[Any, bool], AbstractContextManager[Any] | None]) -> None:
    """Runs the backward of each micro-batch within `around(stage, is_last)`.

    It does nothing until the script has imported pipelining, and nothing after its first effect.
    """
    module = sys.modules.get("torch.distributed.pipelining.stage")
    if module is None or hasattr(module._PipelineStageBase.backward_maybe_with_nosync, "_ours"):
        return
    stock = module._PipelineStageBase.backward_maybe_with_nosync

    @functools.wraps(stock)
    def backward(
        stage: Any, backward_type: Any, bwd_kwargs: Any, last_backward: bool = False
    ) -> Any:
        with around(stage, last_backward) or contextlib.nullcontext():
            return stock(stage, backward_type, bwd_kwargs, last_backward)

    vars(backward)["_ours"] = True
    module._PipelineStageBase.backward_maybe_with_nosync = backward


def check_replicas(manifest: Manifest, groups: Groups) -> None:
    """On all ranks of the job. Parts keep their own initial weights, which must be the same."""
    counts = session().rank == groups.group[0] and groups.mesh_peers
    checksums = {
        name: int(p.detach().contiguous().flatten().view(torch.int16).sum())
        for name, p in zip(manifest.names, manifest.parameters, strict=True)
        if counts and not is_spread(p) and not p.is_meta
    }
    offers = collectives.gather("group_sharded_parallel", (groups.mesh_peers, checksums))
    first: dict[tuple[Any, str], tuple[int, int]] = {}
    for rank, (peers, offer) in enumerate(offers):
        for name, checksum in offer.items():
            other, expected = first.setdefault((peers, name), (rank, checksum))
            if checksum != expected:
                raise UsageError(
                    f'"{name}" is replicated over a mesh, but differs between the ranks {other} '
                    f"and {rank}. Seed all ranks alike before building the model."
                )
