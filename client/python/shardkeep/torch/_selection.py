"""Which parameters stay whole at stage 3."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from shardkeep.core.selection import excluded_layers


def excluded_parameters(model: nn.Module, exclude_layer: Iterable[Any] | None) -> set[int]:
    """Returns, by `id`, the own parameters of the layers named, and of those under TorchScript."""
    modules = list(model.modules())
    layers = [module for module in modules if type(module).__module__.startswith("torch.jit.")]
    layers += excluded_layers(modules, exclude_layer, nn.Module)
    return {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}
