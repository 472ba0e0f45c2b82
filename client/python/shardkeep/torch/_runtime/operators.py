"""Says how an operator treats its arguments, for the tensor classes that have no memory."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep.torch import _internals

# These operators need only the shape of their first argument.
_SHAPE_ONLY = frozenset(
    [f"{kind}_like" for kind in ("empty", "full", "ones", "rand", "randn", "zeros")]
    + [f"new_{kind}" for kind in ("empty", "empty_strided", "full", "ones", "zeros")]
)
# These operators of the common layers change nothing, return no alias, and may safely run twice.
_PURE = frozenset([
    "add", "addmm", "baddbmm", "bmm", "convolution", "convolution_backward", "embedding", "mm",
    "mul", "native_group_norm", "native_group_norm_backward", "native_layer_norm",
    "native_layer_norm_backward",
])  # fmt: skip


@dataclass(frozen=True)
class Traits:
    composite: bool
    views: bool
    shape_only: bool
    reshapes: bool
    pure: bool
    changes: frozenset[int | str]  # It writes to these arguments, by position and by name.


@functools.cache
def traits_of(func: Any) -> Traits:
    changes = [
        key
        for place, argument in enumerate(_internals.schema_of(func).arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for key in (place, argument.name)
    ]
    return Traits(
        _internals.has_kernel(func.name(), _internals.composite_key),
        func.is_view,
        func.overloadpacket.__name__ in _SHAPE_ONLY,
        torch.Tag.inplace_view in func.tags,
        func.namespace == "aten" and func.overloadpacket.__name__ in _PURE and not changes,
        frozenset(changes),
    )
