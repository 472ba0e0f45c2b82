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


def _cast(values: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.to(target) if t.dtype == source else t, values)


@dataclass
class _CastInputs:
    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return _cast((args, kwargs), torch.float32, self.dtype)


@dataclass
class _CastOutputs:
    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        return _cast(output, self.dtype, torch.float32)


def cast_at_borders(model: nn.Module, cast: set[int], dtype: torch.dtype) -> None:
    """Lets the loop go on passing float32 to the model, and getting float32 back."""
    for module in model.modules():
        if module is model or any(id(p) in cast for p in module.parameters(recurse=False)):
            module.register_forward_pre_hook(_CastInputs(dtype), with_kwargs=True)
    model.register_forward_hook(_CastOutputs(dtype))
