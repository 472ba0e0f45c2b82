"""Lets tensors of an optimizer's state follow later steps, as those of plain PyTorch do.

A script may keep a state dict for the rest of its run. So such a tensor is brought up to date only
when it is used, and until then has a subclass that notices that.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardkeep.torch import _internals


class Follower:
    """Stands for the tensors of one entry that somebody may still hold."""

    def __init__(self, entry: Mapping[Any, Any], catch_up: Callable[["Follower"], None]) -> None:
        self.tensors = weakref.WeakValueDictionary(
            {key: value for key, value in entry.items() if torch.is_tensor(value)}
        )
        # Nothing would notice a read of these, so they cannot follow.
        self.has_numbers = any(type(value) in (int, float) for value in entry.values())
        self._catch_up = catch_up

    def catch_up(self) -> None:
        self._catch_up(self)

    def mark(self) -> None:
        tensor: Any
        for tensor in self.tensors.values():
            tensor._follower = self
            tensor.__class__ = _stale_class(tensor.__class__)

    def unmark(self) -> None:
        for tensor in self.tensors.values():
            if isinstance(tensor, _Stale):
                tensor.__class__ = tensor._fresh
                del tensor._follower


class _Stale:
    _fresh: type[Any]
    _follower: Follower

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in _internals.tree_leaves([args, kwargs]):
            if isinstance(value, _Stale):
                value._follower.catch_up()
        return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._follower.catch_up()
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: Any) -> Any:
        self._follower.catch_up()
        return self.__deepcopy__(memo)


@functools.cache
def _stale_class(kind: type[Any]) -> type[Any]:
    return type(kind.__name__, (_Stale, kind), {"_fresh": kind})
