"""Handles the optimizers of a wrapped model that were not passed to `group_sharded_parallel`.

One that is made after the wrapping is sharded at its first step. Any other, and one that cannot be
sharded, runs as it is on whole gradients, which it reads like any script.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardkeep.core.engine import ENGINES, is_sharded_optimizer
from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.torch._engine import Engine
from shardkeep.torch._optimizers.probing import is_wrapper
from shardkeep.torch._optimizers.runner import RUNNING
from shardkeep.torch._spec.optimizers import parameters_of


@functools.cache
def watch_optimizers() -> None:
    patch("torch.optim:Optimizer.__init__", _construct)
    register_optimizer_step_pre_hook(_before_step)


def _engines_of(optimizer: Any) -> list[Engine]:
    parameters = {*map(id, parameters_of(optimizer))}
    return [e for e in list(ENGINES) if isinstance(e, Engine) and e.has_any_of(parameters)]


def _construct(stock: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    stock(optimizer, *args, **kwargs)
    if not _engines_of(optimizer):
        return
    own_step, tried = type(optimizer).step, False

    @functools.wraps(own_step)
    def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal tried
        if not tried and not is_sharded_optimizer(optimizer):
            tried = True
            _try_to_shard(optimizer)
        if is_sharded_optimizer(optimizer):
            # Until now, GradScaler took it for an optimizer whose own kernel unscales and skips.
            if getattr(optimizer, "found_inf", False):
                return None
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:
                for gradient in (p.grad for p in parameters_of(optimizer) if p.grad is not None):
                    gradient.div_(scale)
            return optimizer.step(*args, **kwargs)
        return own_step(optimizer, *args, **kwargs)

    optimizer.step = types.MethodType(step, optimizer)


def _try_to_shard(optimizer: Any) -> None:
    engines = _engines_of(optimizer)
    if len(engines) == 1 and not engines[0].keeping.kept and not is_wrapper(optimizer):
        try:
            engines[0].add_optimizers([optimizer])
        except UsageError:
            return  # It runs as it is, which gives the same result.


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not (RUNNING or is_sharded_optimizer(optimizer) or is_wrapper(optimizer)):
        for engine in _engines_of(optimizer):
            engine.before_unsharded_step(optimizer)
