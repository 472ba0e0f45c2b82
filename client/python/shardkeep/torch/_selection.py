"""Which parameters stay whole at stage 3."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardkeep.errors import UsageError


def excluded_parameters(model: nn.Module, exclude_layer: Iterable[Any] | None) -> set[int]:
    """Returns, by `id`, the own parameters of the layers named, and of those under TorchScript."""
    modules = list(model.modules())
    layers = [module for module in modules if type(module).__module__.startswith("torch.jit.")]
    single = isinstance(exclude_layer, str | type | int | torch.nn.Module)
    for entry in [exclude_layer] if single else exclude_layer or ():
        matching = [module for module in modules if _matches(module, entry)]
        if not matching:
            raise UsageError(
                f"{entry!r} in exclude_layer matches no layer of the model. Give a class, its "
                "name, a module or its id."
            )
        layers += matching
    return {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}


def _matches(module: nn.Module, entry: Any) -> bool:
    if isinstance(entry, str):
        return type(module).__name__ == entry
    if isinstance(entry, type):
        return isinstance(module, entry)
    return entry == id(module) if isinstance(entry, int) else entry is module
