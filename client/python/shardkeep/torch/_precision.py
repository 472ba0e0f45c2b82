"""What `param_dtype` does to a model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch._gradients import DTYPES


def check_dtype(argument: str, dtype: Any) -> _native.DType:
    """Returns the client's name for a dtype that was passed, where None means float32."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in DTYPES):
        raise UsageError(
            f"{argument} is {dtype!r}. Use torch.bfloat16, torch.float16, torch.float32 or None."
        )
    return DTYPES[dtype or torch.float32]


def parameters_to_cast(model: nn.Module, dtype: torch.dtype | None) -> set[int]:
    """By `id`. A norm with running statistics stays in float32, as its kernels ask."""
    if dtype in (None, torch.float32):
        return set()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._NormBase)]
    kept = {id(parameter) for norm in norms for parameter in norm.parameters()}
    return {id(p) for p in model.parameters() if p.dtype == torch.float32} - kept


@dataclass
class _CastInputs:
    """Lists and dicts are left alone, since a layer may change them for its caller."""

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
        return tree_map_only(
            torch.Tensor, lambda t: t.float() if t.dtype == self.dtype else t, output
        )


def cast_at_borders(model: nn.Module, cast: set[int], dtype: torch.dtype) -> None:
    """Lets the loop go on passing float32 to the model, and getting float32 back.

    Only the innermost layers cast. Further out an input may be a time step or a target.
    """
    for module in model.modules():
        children = [name for name, _ in module.named_children() if name != "parametrizations"]
        innermost = not children or isinstance(module, nn.MultiheadAttention)
        if innermost and any(id(parameter) in cast for parameter in module.parameters()):
            module.register_forward_pre_hook(_CastInputs(dtype), with_kwargs=True)
    model.register_forward_hook(_CastOutputs(dtype))
