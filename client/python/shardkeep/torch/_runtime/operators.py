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


@dataclass(frozen=True)
class Traits:
    composite: bool
    views: bool
    shape_only: bool
    reshapes: bool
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
        frozenset(changes),
    )
