"""Notices accesses to `.grad` while it does not hold the group's truth.

That is when a gradient may be assigned by hand, and so is one rank's, and when this rank has none
but another may. For that time a parameter's class is a subclass of its own that tells of accesses.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from shardkeep.torch._guards import lift

_GRAD: Any = torch.Tensor.grad
# Reads `.grad` past a watch.
gradient_of: Callable[[Any], torch.Tensor | None] = _GRAD.__get__
# Takes the parameter, and whether its gradient is about to be read or replaced.
Listener = Callable[[Any, bool], None]


class _Watched:
    """The first base of a watched parameter's class."""

    _listener: ClassVar["weakref.WeakMethod[Listener]"]
    _unwatched: ClassVar[type[Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._unwatched(*args, **kwargs)

    @property
    def grad(self) -> Any:
        if listener := self._listener():
            listener(self, True)
        return gradient_of(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        if listener := self._listener():
            listener(self, False)
        _GRAD.__set__(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy is of the parameter's own class."""
        watched = type(self)
        unwatch(self)
        try:
            return copy.deepcopy(self, memo)
        finally:
            self.__class__ = watched


def unwatch(parameter: Any) -> bool:
    """Restores the parameter's class, and returns whether it was being watched."""
    watched = isinstance(parameter, _Watched)
    if watched:
        parameter.__class__ = parameter._unwatched
    return watched


class Watch:
    """Calls a method before each access to the `.grad` of a watched parameter."""

    def __init__(self, parameters: Sequence[torch.Tensor], listener: Listener) -> None:
        shared = {"_listener": weakref.WeakMethod(listener)}
        self._classes = {
            kind: type(kind.__name__, (_Watched, kind), {**shared, "_unwatched": kind})
            for kind in {type(parameter) for parameter in parameters}
        }

    def begin(self, parameter: torch.Tensor) -> None:
        if not isinstance(parameter, _Watched):
            parameter.__class__ = self._classes[type(lift(parameter))]
