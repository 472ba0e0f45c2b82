"""Lets a processor without bfloat16 instructions stand in for one that has them."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def _widened(operator: Callable[..., Any], *operands: torch.Tensor, **options: Any) -> torch.Tensor:
    dtype = operands[-1].dtype
    wide = [operand.float() if dtype == torch.bfloat16 else operand for operand in operands]
    result = wide[-1].new_empty(0)
    operator(*wide, **options, out=result)  # That form of the operator is still PyTorch's own.
    return result.to(dtype)


@functools.cache
def widen_products() -> object:
    """Multiplies bfloat16 matrices in float32. PyTorch's own emulation takes 25 times as long."""
    library = torch.library.Library("aten", "IMPL")
    for name in () if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ("mm", "addmm"):
        library.impl(name, functools.partial(_widened, getattr(torch, name)), "CPU")
    return library  # The kernels last as long as this does.
