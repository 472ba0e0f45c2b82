"""Lists the floating-point types that the workers support."""

from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError

DTYPES = {
    torch.float32: _native.DType.FLOAT32,
    torch.bfloat16: _native.DType.BFLOAT16,
    torch.float16: _native.DType.FLOAT16,
}


def check_dtype(argument: str, dtype: Any) -> _native.DType:
    """Returns the client's name for a dtype that was passed, where None means float32."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in DTYPES):
        raise UsageError(
            f"{argument} is {dtype!r}. Use torch.bfloat16, torch.float16, torch.float32 or None."
        )
    return DTYPES[dtype or torch.float32]
