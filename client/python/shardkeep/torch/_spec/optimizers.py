"""Translates PyTorch's optimizers into the workers' terms."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep import _native
from shardkeep.core.engine import is_sharded_optimizer
from shardkeep.core.manifest import Manifest
from shardkeep.errors import UsageError
from shardkeep.torch._optimizers.probing import probe
from shardkeep.torch._optimizers.runner import Runner

Group = Mapping[str, Any]


@dataclass(frozen=True)
class Kind:
    """Describes an optimizer that the workers implement."""

    name: str
    options: tuple[str, ...]  # This leaves out lr, weight_decay, maximize and betas.
    # This maps the state's keys, in the workers' order, to any option that enables them.
    moments: Mapping[str, str | None]
    counts_steps: bool = True

    def name_for(self, group: Group) -> str:
        return "adamw" if group.get("decoupled_weight_decay") else self.name

    def moments_for(self, group: Group) -> list[str]:
        return [key for key, option in self.moments.items() if option is None or group[option]]


_KINDS: dict[type[torch.optim.Optimizer], Kind] = {
    torch.optim.SGD: Kind(
        "sgd", ("momentum", "dampening", "nesterov"), {"momentum_buffer": None}, counts_steps=False
    ),
    torch.optim.Adam: Kind(
        "adam", ("eps", "amsgrad"), dict.fromkeys(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"])
    ),
    torch.optim.Adamax: Kind("adamax", ("eps",), dict.fromkeys(["exp_avg", "exp_inf"])),
    torch.optim.Adagrad: Kind(
        "adagrad", ("eps", "lr_decay", "initial_accumulator_value"), {"sum": None}
    ),
    torch.optim.RMSprop: Kind(
        "rmsprop",
        ("eps", "alpha", "momentum", "centered"),
        {"square_avg": None, "grad_avg": "centered", "momentum_buffer": None},
    ),
}


# An optimizer's step is either a rule that the workers implement, or its own code in the trainers.
Method = Kind | Runner


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(
            f"the optimizer {name} is not supported. Pass a torch.optim.Optimizer, a list of them, "
            "or None."
        )
    if "steps" in vars(optimizer) and is_sharded_optimizer(optimizer):
        raise UsageError("the optimizer is sharded already. Wrap a model and its optimizer once.")
    # A scheduler wraps the instance's step, only to note that it was called.
    if inspect.unwrap(optimizer.step) is not inspect.unwrap(type(optimizer).step):
        raise UsageError(
            f"this {name} has been given a step() of its own, which wrapping would replace. Put "
            "that code into a subclass, or into the optimizer's hooks."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UsageError("a differentiable optimizer is not supported. Leave that option out.")


def choose_methods(optimizers: Sequence[Any], device: Callable[[], torch.device]) -> list[Method]:
    """Returns how each optimizer is run, or raises if its step could not be reproduced."""
    methods: list[Method] = []
    fused: set[int] = set()  # The workers keep the moments of one optimizer for each parameter.
    for optimizer in optimizers:
        step, own = inspect.unwrap(type(optimizer).step), {*map(id, parameters_of(optimizer))}
        kinds = (kind for stock, kind in _KINDS.items() if step is inspect.unwrap(stock.step))
        if (kind := next(kinds, None)) is not None and fused.isdisjoint(own):
            fused |= own
            methods.append(kind)
        else:
            methods.append(probe(optimizer, device()))
    return methods


def count_moments(optimizer: torch.optim.Optimizer, kind: Kind) -> int:
    """Returns the most arrays that a group keeps for each weight, with its present options."""
    optional = {"momentum_buffer": "momentum", "max_exp_avg_sq": "amsgrad"}
    return max(
        sum(key not in optional or bool(group[optional[key]]) for key in kind.moments_for(group))
        for group in optimizer.param_groups
    )


def read_groups(
    optimizer: torch.optim.Optimizer, kind: Kind, manifest: Manifest
) -> list[_native.ParameterGroup]:
    """Returns the groups with their options as they are now."""
    groups = []
    for group in optimizer.param_groups:
        keys = ("lr", "weight_decay", "maximize", *kind.options)
        # PyTorch reads initial_accumulator_value only from the defaults.
        options = {
            key: float((optimizer.defaults if key == "initial_accumulator_value" else group)[key])
            for key in keys
        }
        if "betas" in optimizer.defaults:
            options["beta1"], options["beta2"] = map(float, group["betas"])
        tensors = manifest.indices_of(group["params"])
        groups.append(_native.ParameterGroup(kind.name_for(group), options, tensors))
    return groups
