"""Translates PyTorch's optimizers into the workers' terms."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep import _native
from shardkeep.core.manifest import Manifest
from shardkeep.errors import UsageError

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
_SUPPORTED = "Use torch.optim.SGD, Adam, AdamW, Adamax, Adagrad or RMSprop."


def kind_of(optimizer: Any) -> Kind:
    """Returns the optimizer's kind, or raises if the workers would not reproduce its step."""
    name = type(optimizer).__name__
    stock = next((stock for stock in _KINDS if isinstance(optimizer, stock)), None)
    if stock is None:
        raise UsageError(f"the optimizer {name} is not supported. {_SUPPORTED}")
    if "steps" in vars(optimizer) and "synchronize" in vars(optimizer):
        raise UsageError("the optimizer is sharded already. Wrap a model and its optimizer once.")
    # A scheduler wraps the instance's step, only to note that it was called.
    if inspect.unwrap(optimizer.step) is not inspect.unwrap(stock.step):
        raise UsageError(
            f"{name} has a step() of its own, which the workers cannot run. {_SUPPORTED}"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UsageError("a differentiable optimizer is not supported. Leave that option out.")
    return _KINDS[stock]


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
