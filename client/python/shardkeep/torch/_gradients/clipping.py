"""Makes PyTorch's clipping and pipeline schedules do right by a model that is in several parts.

Neither asks a model what it wants, so one function of each is wrapped. Other models are not
affected, and neither is `torch.nn.utils.get_total_norm`, whose callers combine stages themselves.
"""

import functools
import weakref
from typing import Any

import torch

from shardkeep.torch._gradients.hooks import Gradients
from shardkeep.torch._gradients.sharded import StandIn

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
