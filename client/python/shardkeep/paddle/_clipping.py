"""Runs Paddle's clipping functions, and an optimizer's `grad_clip`, without gathering gradients.

A script that has imported one of the functions by name before this module keeps Paddle's own. That
gives the same result through `.grad`, but gathers.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import paddle

from shardkeep import _native
from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.paddle._gradients import Gradients
from shardkeep.paddle._parameters import Present


def clip_for_step(
    native: _native.Model, gradients: Gradients, clip: Any, indices: list[int]
) -> None:
    """Applies a `grad_clip` to these gradients."""
    if clip is None or not indices:
        return
    jointly = isinstance(clip, paddle.nn.ClipGradByGlobalNorm)
    gradients.mark_clipped(() if jointly else indices)
    if isinstance(clip, paddle.nn.ClipGradByValue):
        gradients.clamp(indices, clip.min, clip.max)
        return
    if jointly and native.parts() > 1:
        norms = [(indices, native.joint_gradient_norm(indices))]
    elif jointly:
        norms = [(indices, math.hypot(*gradients.norms(indices, 2)))]
    else:
        norms = [([i], n) for i, n in zip(indices, gradients.norms(indices, 2), strict=True)]
    for own, norm in norms:
        if clip.clip_norm < norm < math.inf:
            gradients.scale(own, clip.clip_norm / norm)


def _divide(parameters: Any) -> tuple[dict[Any, list[int]], Any]:
    """Returns the wrapped parameters' indices by their engine, and what is left for Paddle."""
    listed = [parameters] if isinstance(parameters, paddle.Tensor) else parameters
    # Paddle goes over an iterator twice, and clips a repeated parameter twice.
    if not isinstance(listed, list | tuple) or len({*map(id, listed)}) < len(listed):
        return {}, parameters
    wrapped: dict[Any, list[int]] = {}
    for parameter in (p for p in listed if isinstance(p, Present)):
        engine: Any = parameter._owner
        wrapped.setdefault(engine, []).append(engine.manifest.indices[id(parameter)])
    for engine, indices in wrapped.items():
        engine.gradients.prepare(indices)
    return wrapped, [p for p in listed if not isinstance(p, Present)]


def _clip_grad_norm(
    stock: Callable[..., Any],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Any:
    wrapped, rest = _divide(parameters)
    if not wrapped:
        return stock(rest, max_norm, norm_type, error_if_nonfinite)
    norms: list[float] = []
    for engine, indices in wrapped.items():
        if not engine.has_parts:
            norms += engine.gradients.norms(indices, norm_type)
        elif norm_type == 2:
            norms.append(engine.keeping.native.joint_gradient_norm(indices))
        else:
            raise UsageError(
                "the model is split over a mesh, whose parts share only the 2-norm. Clip by that "
                "norm."
            )
    # A gradient of one element has the same norm, whatever the order, so Paddle can do the rest.
    dtype = next((p.dtype for p in rest if p.grad is not None), paddle.float32)
    stand_ins = [types.SimpleNamespace(grad_=paddle.full([1], norm, dtype)) for norm in norms]
    total = stock([*stand_ins, *rest], max_norm, norm_type, error_if_nonfinite)
    factor = float(max_norm) / (total.item() + 1e-6)
    for engine, indices in wrapped.items():
        engine.gradients.scale(indices, 1 if factor > 1 else factor)
    return total


def _clip_grad_value(stock: Callable[..., None], parameters: Any, clip_value: float) -> None:
    wrapped, rest = _divide(parameters)
    stock(rest, clip_value)
    for engine, indices in wrapped.items():
        engine.gradients.clamp(indices, -float(clip_value), float(clip_value))


patch("paddle.nn.utils:clip_grad_norm_", _clip_grad_norm)
patch("paddle.nn.utils:clip_grad_value_", _clip_grad_value)
