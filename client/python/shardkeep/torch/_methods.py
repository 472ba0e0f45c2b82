"""Gives a wrapped model and its optimizers their new methods and hooks.

Each looks its engine up when it is called, since joining models replaces the engine, and libraries
hold on to the methods.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import torch

from shardkeep.core import engine as neutral
from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.torch import _internals


class Served(Protocol):
    """Lists what these methods need from the engine."""

    def step_optimizer(self, optimizer: Any) -> None: ...
    def state_dict_of(self, optimizer: Any) -> Any: ...
    def clip(self, optimizer: Any, max_norm: float) -> torch.Tensor: ...
    def clearing(self) -> Any: ...
    def suspect_changes(self) -> None: ...
    def before_training_forward(self) -> None: ...
    def load_masters(self, model: torch.nn.Module, state_dict: Any, prefix: str) -> None: ...


def install_on_model(
    model: torch.nn.Module, hook: type[neutral.OriginalOnly], shares_buffers: bool, is_cast: bool
) -> None:
    """`hook` is the class by which a pickled model knows the hooks."""
    patch("torch.nn:Module.state_dict", neutral.watch_state_dict)
    patch("torch.nn:Module.load_state_dict", neutral.watch_load_state_dict)
    vars(model).setdefault(_internals.DDP_IGNORE_LIST, _RefusesDdp())
    if shares_buffers:
        model.register_forward_pre_hook(hook(_before_forward), prepend=True)
    if is_cast:
        model.register_load_state_dict_pre_hook(hook(_before_load))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(model: torch.nn.Module, _: Any) -> None:
    # One rank may evaluate alone, and a forward within backward is only a recomputation.
    if model.training and torch.is_grad_enabled() and _internals.backward_pass_id() == -1:
        cast(Served, neutral.engine_of(model)).before_training_forward()


def _before_load(model: torch.nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    cast(Served, neutral.engine_of(model)).load_masters(model, state_dict, prefix)


def install_on_optimizer(optimizer: Any) -> None:
    clear, add_group = optimizer.zero_grad, optimizer.add_param_group

    def engine() -> Served:
        return cast(Served, neutral.engine_of_optimizer(optimizer))

    def step(optimizer: Any, closure: Callable[[], Any] | None = None, **others: Any) -> Any:
        for name in others:
            raise UsageError(
                f'a sharded step() takes only a closure, and was given "{name}". Put that value '
                "into the optimizer's groups."
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        setattr(optimizer, _internals.STEP_WAS_CALLED, True)
        engine().step_optimizer(optimizer)
        return loss

    @functools.wraps(clear)
    def zero_grad(*args: Any, **kwargs: Any) -> Any:
        with engine().clearing():
            return clear(*args, **kwargs)

    @functools.wraps(add_group)
    def add_param_group(*args: Any, **kwargs: Any) -> Any:
        engine().suspect_changes()
        return add_group(*args, **kwargs)

    def clip_grad_norm_(max_norm: float) -> torch.Tensor:
        """Clips the optimizer's gradients by their joint 2-norm, and returns that norm."""
        return engine().clip(optimizer, float(max_norm))

    hooked: Any = torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(step))
    setattr(hooked, _internals.STEP_SETS_FLAG, True)
    optimizer.step = types.MethodType(hooked, optimizer)
    optimizer.zero_grad = torch.compiler.disable(zero_grad)
    optimizer.add_param_group = add_param_group
    optimizer.clip_grad_norm_ = clip_grad_norm_
    optimizer.state_dict = lambda: engine().state_dict_of(optimizer)
    # Otherwise GradScaler would leave the unscaling to a fused optimizer's own kernel.
    setattr(optimizer, _internals.STEP_UNSCALES, False)


torch.optim.Optimizer.committed_steps = neutral.CommittedSteps()  # type: ignore[attr-defined]


class _RefusesDdp:
    """Raises when DistributedDataParallel reads it as a list. A copy of it is an empty list."""

    def __iter__(self) -> Iterator[str]:
        raise UsageError(
            "the model is sharded, and so cannot be under DistributedDataParallel too. In place of "
            "transformers.Trainer use shardkeep.hf.Trainer, or shardkeep.hf.sharded(YourTrainer) "
            "for a subclass. In place of accelerate.Accelerator use shardkeep.hf.Accelerator. Give "
            "Lightning's Trainer strategy=shardkeep.lightning.ShardkeepStrategy(). Each shards the "
            "model itself, so remove the call to group_sharded_parallel."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()
