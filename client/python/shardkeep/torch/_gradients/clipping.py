"""Makes `clip_grad_norm_` ask the workers once for the norm of all gradients.

For a model that is split over a mesh or a pipeline, that norm covers all its parts. PyTorch has no
hook for this, so one of its functions is patched. Other models are not affected, and neither is
`torch.nn.utils.get_total_norm`, whose callers combine the stages themselves.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._gradients.hooks import Gradients
from shardkeep.torch._gradients.sharded import ShardedGradient, norms_in_one

_parts: "weakref.WeakSet[Gradients]" = weakref.WeakSet()


def serve_clipping(gradients: Gradients) -> None:
    if gradients.averages.has_parts:
        _parts.add(gradients)
    patch(_internals.TOTAL_NORM, _total_norm)


def _total_norm(stock: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    is_euclidean = float(args[0] if args else kwargs.get("norm_type", 2)) == 2
    if is_euclidean and not _parts and (norms := norms_in_one(tensors)) is not None:
        return stock([norms], *args, **kwargs)
    rest: list[torch.Tensor] = []
    joint: dict[Any, list[ShardedGradient]] = {}
    for tensor in tensors:
        if isinstance(tensor, ShardedGradient) and tensor.owner.averages.has_parts:
            joint.setdefault(tensor.owner.averages, []).append(tensor)
        else:
            rest.append(tensor)
    if not joint and not rest:
        joint = {gradients.averages: [] for gradients in _parts if gradients.all_frozen()}
    if joint and not is_euclidean:
        raise UsageError(
            "the model is split over a mesh or a pipeline, whose parts share only the 2-norm. Clip "
            "by that norm."
        )
    for averages, gradients in joint.items():
        averages.send_zeros()
        norm = averages.native.joint_gradient_norm([g.tensor_index for g in gradients])
        rest.append(torch.tensor([norm], device=averages.device))
    return stock(rest, *args, **kwargs)
