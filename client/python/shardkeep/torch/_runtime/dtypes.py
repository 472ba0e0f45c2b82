"""Lists the types that the workers train, and those whose bytes they only keep."""

from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError

DTYPES = {
    torch.float32: _native.DType.FLOAT32,
    torch.bfloat16: _native.DType.BFLOAT16,
    torch.float16: _native.DType.FLOAT16,
}
# A frozen parameter may also have one of these. The values are their names in safetensors.
RAW_DTYPES = {
    torch.bool: "BOOL",
    torch.complex64: "C64",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def check_dtype(argument: str, dtype: Any) -> _native.DType:
    """Returns the client's name for a dtype that was passed, where None means float32."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in DTYPES):
        raise UsageError(
            f"{argument} is {dtype!r}. Use torch.bfloat16, torch.float16, torch.float32 or None."
        )
    return DTYPES[dtype or torch.float32]
