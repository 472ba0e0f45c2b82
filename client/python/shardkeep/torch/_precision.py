"""Casts inputs and outputs for `param_dtype`. Pickled models refer to these classes by name."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardkeep.torch import _internals


@dataclass
class _CastInputs:
    """Casts float32 inputs, except in lists and dicts, which a layer may change for its caller."""

    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self._cast(args), {name: self._cast(value) for name, value in kwargs.items()}

    def _cast(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._cast, value))
        single = isinstance(value, torch.Tensor) and value.dtype == torch.float32
        return value.to(self.dtype) if single else value


@dataclass
class _CastOutputs:
    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return _internals.tree_map_only(
            torch.Tensor, lambda t: t.float() if t.dtype == self.dtype else t, output
        )


def cast_outputs(model: nn.Module, dtype: torch.dtype) -> None:
    """Lets the loop go on getting float32 from the model."""
    model.register_forward_hook(_CastOutputs(dtype))


def cast_inputs(model: nn.Module, cast: set[int], dtype: Any) -> None:
    """Lets the loop go on passing float32 to the layers that have the parameters with these ids.

    Only the innermost layers cast their inputs, since an outer one may get a time step or a target.
    """
    for module in model.modules():
        children = [name for name, _ in module.named_children() if name != "parametrizations"]
        innermost = not children or isinstance(module, nn.MultiheadAttention)
        if innermost and any(id(parameter) in cast for parameter in module.parameters()):
            module.register_forward_pre_hook(_CastInputs(dtype), with_kwargs=True)
